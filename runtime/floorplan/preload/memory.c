/* Counts this process's GPU memory against the container's limit. */
#include "floorplan.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#define PAGE ((uint64_t)2 << 20)
#define MAX_POOLS 64

/* An allocation, a physical handle of the virtual memory API, or one mapping of such a handle. */
struct block {
    uint64_t key, bytes;
    unsigned references;
    struct block *handle;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *allocations, *handles, *mappings, *host_pools;
static uint64_t counted; /* everything but the pools */
static uint64_t pooled;
static CUmemoryPool pools[MAX_POOLS];
static unsigned pool_count;

static int compare(const void *left, const void *right)
{
    uint64_t a = ((const struct block *)left)->key, b = ((const struct block *)right)->key;
    return (a > b) - (a < b);
}

static struct block *find(void **tree, uint64_t key)
{
    struct block **node = tfind(&(struct block){.key = key}, tree, compare);
    return node ? *node : NULL;
}

static void insert(void **tree, struct block value)
{
    struct block *block = malloc(sizeof *block), **node = NULL;
    if (block) {
        *block = value;
        node = tsearch(block, tree, compare);
    }
    if (!node)
        stop("the host is out of memory");
    if (*node != block) { /* the driver freed the earlier one by a route that we do not see */
        counted -= (*node)->handle ? 0 : (*node)->bytes;
        **node = value;
        free(block);
    }
}

static void release(void **tree, struct block *block)
{
    if (!block || --block->references > 0)
        return;
    if (block->handle)
        release(&handles, block->handle);
    else
        counted -= block->bytes;
    tdelete(block, tree, compare);
    free(block);
    budget_record(counted + pooled);
}

/* Pools give memory back with no call that we could see, so they are asked. */
static void measure_pools(void)
{
    pooled = 0;
    for (unsigned i = 0; i < pool_count; i++) {
        uint64_t bytes = 0;
        DRIVER(cuMemPoolGetAttribute)(pools[i], CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
        pooled += bytes;
    }
}

/* The driver packs small allocations together and gives larger ones whole pages. */
static uint64_t footprint(uint64_t bytes)
{
    uint64_t unit = bytes > PAGE / 2 ? PAGE : 512;
    return bytes > assignment()->memory_bytes ? bytes : (bytes + unit - 1) / unit * unit;
}

static CUresult reserve(uint64_t bytes)
{
    pthread_mutex_lock(&mutex);
    measure_pools();
    bool fits = bytes <= assignment()->memory_bytes && budget_claim(counted + pooled + bytes);
    counted += fits ? bytes : 0;
    pthread_mutex_unlock(&mutex);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* Turns a reservation into a block, or gives it back if the driver refused. */
static CUresult settle(CUresult result, void **tree, const unsigned long long *key, uint64_t bytes)
{
    pthread_mutex_lock(&mutex);
    if (result == CUDA_SUCCESS)
        insert(tree, (struct block){.key = *key, .bytes = bytes, .references = 1});
    else
        counted -= bytes;
    budget_record(counted + pooled);
    pthread_mutex_unlock(&mutex);
    return result;
}

#define ALLOCATE(tree, key, bytes, call) (reserve(bytes) ?: settle(call, tree, key, bytes))

/* Called before the driver frees, since another thread may be given the same key at once. */
static void forget(void **tree, uint64_t key)
{
    pthread_mutex_lock(&mutex);
    release(tree, find(tree, key));
    pthread_mutex_unlock(&mutex);
}

bool memory_open(void)
{
    static bool charged;
    return charged = charged || reserve(CONTEXT_BYTES) == CUDA_SUCCESS;
}

void memory_reset(void)
{
    pthread_mutex_lock(&mutex);
    while (allocations)
        release(&allocations, *(struct block **)allocations);
    pthread_mutex_unlock(&mutex);
}

HOOK(cuMemAlloc_v2, cuMemAlloc, 3020, CUdeviceptr *pointer, size_t bytes)
{
    return ALLOCATE(&allocations, pointer, footprint(bytes), DRIVER(cuMemAlloc_v2)(pointer, bytes));
}

HOOK(cuMemAllocManaged, cuMemAllocManaged, 6000, CUdeviceptr *pointer, size_t bytes, unsigned flags)
{
    return ALLOCATE(&allocations, pointer, footprint(bytes), DRIVER(cuMemAllocManaged)(pointer, bytes, flags));
}

HOOK(cuMemAllocPitch_v2, cuMemAllocPitch, 3020, CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
     unsigned element)
{
    uint64_t bytes = footprint((width + 511) / 512 * 512 * height);
    return ALLOCATE(&allocations, pointer, bytes, DRIVER(cuMemAllocPitch_v2)(pointer, pitch, width, height, element));
}

HOOK(cuMemFree_v2, cuMemFree, 3020, CUdeviceptr pointer)
{
    forget(&allocations, pointer);
    return DRIVER(cuMemFree_v2)(pointer);
}

/* Physical memory of the virtual memory API lives until its last handle and its last mapping are gone. */

HOOK(cuMemCreate, cuMemCreate, 10020, CUmemHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
     unsigned long long flags)
{
    if (!properties || properties->location_type != CU_MEM_LOCATION_TYPE_DEVICE)
        return DRIVER(cuMemCreate)(handle, bytes, properties, flags);
    return ALLOCATE(&handles, handle, bytes, DRIVER(cuMemCreate)(handle, bytes, properties, flags));
}

HOOK(cuMemRelease, cuMemRelease, 10020, CUmemHandle handle)
{
    forget(&handles, handle);
    return DRIVER(cuMemRelease)(handle);
}

HOOK(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, 11000, CUmemHandle *handle, void *address)
{
    CUresult result = DRIVER(cuMemRetainAllocationHandle)(handle, address);
    pthread_mutex_lock(&mutex);
    struct block *block = result == CUDA_SUCCESS ? find(&handles, *handle) : NULL;
    if (block)
        block->references++;
    pthread_mutex_unlock(&mutex);
    return result;
}

HOOK(cuMemMap, cuMemMap, 10020, CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle,
     unsigned long long flags)
{
    CUresult result = DRIVER(cuMemMap)(address, bytes, offset, handle, flags);
    pthread_mutex_lock(&mutex);
    struct block *block = result == CUDA_SUCCESS ? find(&handles, handle) : NULL;
    if (block) {
        block->references++;
        insert(&mappings, (struct block){.key = address, .bytes = bytes, .references = 1, .handle = block});
    }
    pthread_mutex_unlock(&mutex);
    return result;
}

HOOK(cuMemUnmap, cuMemUnmap, 10020, CUdeviceptr address, size_t bytes)
{
    pthread_mutex_lock(&mutex);
    CUresult result = DRIVER(cuMemUnmap)(address, bytes);
    for (uint64_t at = address; result == CUDA_SUCCESS && at < address + bytes;) {
        struct block *mapping = find(&mappings, at);
        at += mapping ? mapping->bytes : PAGE;
        release(&mappings, mapping);
    }
    pthread_mutex_unlock(&mutex);
    return result;
}

/* Only the pool knows whether a stream-ordered allocation takes new memory, so it is checked afterwards. */
static CUresult admit_pooled(CUresult result, CUdeviceptr *pointer, CUmemoryPool pool, CUstream stream)
{
    int capturing = 0;
    if (result != CUDA_SUCCESS || DRIVER(cuStreamIsCapturing)(stream, &capturing) != CUDA_SUCCESS || capturing)
        return result;
    if (!pool)
        DRIVER(cuDeviceGetMemPool)(&pool, 0);

    pthread_mutex_lock(&mutex);
    unsigned index = 0;
    while (index < pool_count && pools[index] != pool)
        index++;
    if (index == pool_count && pool_count < MAX_POOLS && !find(&host_pools, (uintptr_t)pool))
        pools[pool_count++] = pool;
    uint64_t before = pooled;
    measure_pools();
    bool fits = pooled == before || budget_claim(counted + pooled);
    if (!fits)
        pooled = before;
    pthread_mutex_unlock(&mutex);
    if (fits)
        return CUDA_SUCCESS;

    IN_ORDER(stream, MARKS_ORDER, DRIVER(cuMemFreeAsync)(*pointer, stream));
    IN_ORDER(stream, WAITS, DRIVER(cuStreamSynchronize)(stream));
    DRIVER(cuMemPoolTrimTo)(pool, 0);
    *pointer = 0;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

HOOK(cuMemAllocAsync, cuMemAllocAsync, 11020, CUdeviceptr *pointer, size_t bytes, CUstream stream)
{
    stream = real_stream(stream);
    CUresult result = IN_ORDER(stream, MARKS_ORDER, DRIVER(cuMemAllocAsync)(pointer, bytes, stream));
    return admit_pooled(result, pointer, NULL, stream);
}

HOOK(cuMemAllocAsync_ptsz, cuMemAllocAsync, 11020, CUdeviceptr *pointer, size_t bytes, CUstream stream)
{
    return cuMemAllocAsync(pointer, bytes, stream ?: CU_STREAM_PER_THREAD);
}

HOOK(cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync, 11020, CUdeviceptr *pointer, size_t bytes, CUmemoryPool pool,
     CUstream stream)
{
    stream = real_stream(stream);
    CUresult result = IN_ORDER(stream, MARKS_ORDER, DRIVER(cuMemAllocFromPoolAsync)(pointer, bytes, pool, stream));
    return admit_pooled(result, pointer, pool, stream);
}

HOOK(cuMemAllocFromPoolAsync_ptsz, cuMemAllocFromPoolAsync, 11020, CUdeviceptr *pointer, size_t bytes,
     CUmemoryPool pool, CUstream stream)
{
    return cuMemAllocFromPoolAsync(pointer, bytes, pool, stream ?: CU_STREAM_PER_THREAD);
}

HOOK(cuMemPoolDestroy, cuMemPoolDestroy, 11020, CUmemoryPool pool)
{
    pthread_mutex_lock(&mutex);
    CUresult result = DRIVER(cuMemPoolDestroy)(pool);
    for (unsigned i = 0; result == CUDA_SUCCESS && i < pool_count; i++)
        if (pools[i] == pool)
            pools[i] = pools[--pool_count];
    if (result == CUDA_SUCCESS)
        release(&host_pools, find(&host_pools, (uintptr_t)pool));
    measure_pools();
    budget_record(counted + pooled);
    pthread_mutex_unlock(&mutex);
    return result;
}

/* A pool of host memory is used through the same calls, and takes nothing of the GPU's. */
static CUresult locate_pool(CUresult result, const CUmemoryPool *pool, const int *location_type)
{
    pthread_mutex_lock(&mutex);
    if (result == CUDA_SUCCESS && *location_type >= CU_MEM_LOCATION_TYPE_HOST && !find(&host_pools, (uintptr_t)*pool))
        insert(&host_pools, (struct block){.key = (uintptr_t)*pool, .references = 1});
    pthread_mutex_unlock(&mutex);
    return result;
}

HOOK(cuMemPoolCreate, cuMemPoolCreate, 11020, CUmemoryPool *pool, const CUmemPoolProps *properties)
{
    return locate_pool(DRIVER(cuMemPoolCreate)(pool, properties), pool, &properties->location_type);
}

HOOK(cuMemGetDefaultMemPool, cuMemGetDefaultMemPool, 13000, CUmemoryPool *pool, int *location, int type)
{
    return locate_pool(DRIVER(cuMemGetDefaultMemPool)(pool, location, type), pool, location);
}

HOOK(cuMemGetMemPool, cuMemGetMemPool, 13000, CUmemoryPool *pool, int *location, int type)
{
    return locate_pool(DRIVER(cuMemGetMemPool)(pool, location, type), pool, location);
}

uint64_t memory_used(void)
{
    pthread_mutex_lock(&mutex);
    measure_pools();
    budget_record(counted + pooled);
    uint64_t used = budget_used();
    pthread_mutex_unlock(&mutex);
    return used;
}
