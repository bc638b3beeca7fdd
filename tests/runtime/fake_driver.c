/* Enough of libcuda to test the preload library with no GPU. A context is its own SM count, and so are the
 * thousands of a green context's stream. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../runtime/floorplan/preload/driver.h"

/* The main thread's, and the others'. A static program cannot load a library that has thread-local variables. */
static CUcontext stacks[2][8];
static int depths[2];
#define depth depths[syscall(SYS_gettid) != getpid()]
#define current stacks[syscall(SYS_gettid) != getpid()][depth]

/* For the tests to read and write. */
uint64_t fake_ran_on, fake_running, fake_capturing, fake_greens, fake_most_greens = 100, fake_graphs, fake_bad_queries;
static uint64_t next_key = 1ull << 32, pool_bytes, next_stream = 10, recorded;

static uint64_t sms_of(CUstream stream)
{
    return (uintptr_t)stream / 1000 ?: (uintptr_t)current;
}

#define SUCCEEDS(name, ...) CUresult name(__VA_ARGS__) { return 0; }
#define GIVES(name, statement, ...) CUresult name(__VA_ARGS__) { statement; return 0; }

SUCCEEDS(cuDevicePrimaryCtxRelease_v2, CUdevice device)
SUCCEEDS(cuDevicePrimaryCtxReset_v2, CUdevice device)
GIVES(cuGreenCtxDestroy, fake_greens--, CUgreenCtx green)
SUCCEEDS(cuCtxSetFlags, unsigned flags)
SUCCEEDS(cuMemFree_v2, CUdeviceptr pointer)
SUCCEEDS(cuMemRelease, CUmemHandle handle)
SUCCEEDS(cuMemMap, CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle, unsigned long long flags)
SUCCEEDS(cuMemUnmap, CUdeviceptr address, size_t bytes)
GIVES(cuStreamSynchronize, fake_ran_on = sms_of(stream), CUstream stream)
SUCCEEDS(cuMemPoolTrimTo, CUmemoryPool pool, size_t keep)
GIVES(cuGetErrorName, *name = "CUDA_ERROR_FAKE", CUresult error, const char **name)
GIVES(cuDeviceGetCount, *count = getenv("FAKE_TWO_GPUS") ? 2 : 1, int *count)
GIVES(cuDeviceGetUuid_v2, memcpy(uuid, "\0\0\0\0\0\0\x40\0\x80\0\0\0\0\0\0\1", 16), unsigned char uuid[16], CUdevice device)
GIVES(cuDeviceGetAttribute, *value = which == 133 ? !getenv("FAKE_NO_MPS") : 132, int *value, int which, CUdevice device)
GIVES(cuDevicePrimaryCtxRetain, *context = (CUcontext)132, CUcontext *context, CUdevice device)
GIVES(cuCtxCreate_v2, *context = current = (CUcontext)132, CUcontext *context, unsigned flags, CUdevice device)
GIVES(cuCtxSetCurrent, current = context, CUcontext context)
GIVES(cuCtxPushCurrent_v2, depth++; current = context, CUcontext context)
GIVES(cuCtxPopCurrent_v2, *context = current; depth--, CUcontext *context)
GIVES(cuCtxSetCacheConfig, dprintf(2, "context %lu prefers cache %d\n", (uintptr_t)current, preference), int preference)
GIVES(cuCtxGetCurrent, *context = current, CUcontext *context)
GIVES(cuDeviceGetDevResource, resource->sm_count = 132, CUdevice device, CUdevResource *resource, int type)
GIVES(cuGreenCtxGetDevResource, resource->sm_count = (uintptr_t)green, CUgreenCtx green, CUdevResource *resource, int type)
GIVES(cuCtxFromGreenCtx, *context = (CUcontext)green, CUcontext *context, CUgreenCtx green)
GIVES(cuDeviceTotalMem_v2, *total = 80ull << 30, size_t *total, CUdevice device)
GIVES(cuMemGetInfo_v2, *available = *total = 80ull << 30, size_t *available, size_t *total)
GIVES(cuMemAlloc_v2, *pointer = next_key++, CUdeviceptr *pointer, size_t bytes)
GIVES(cuMemCreate, *handle = next_key++, CUmemHandle *handle, size_t bytes, const void *properties, unsigned long long flags)
GIVES(cuStreamIsCapturing, *status = fake_capturing && (uintptr_t)stream == fake_capturing, CUstream stream, int *status)
GIVES(cuDeviceGetMemPool, *pool = (CUmemoryPool)1, CUmemoryPool *pool, CUdevice device)
GIVES(cuMemPoolGetAttribute, *(uint64_t *)value = pool_bytes, CUmemoryPool pool, int attribute, void *value)
GIVES(cuMemAllocAsync, pool_bytes += *pointer = bytes, CUdeviceptr *pointer, size_t bytes, CUstream stream)
GIVES(cuMemFreeAsync, pool_bytes -= pointer, CUdeviceptr pointer, CUstream stream)
SUCCEEDS(cuMemAllocAsync_ptsz, CUdeviceptr *pointer, size_t bytes, CUstream stream)
SUCCEEDS(cuEventCreate, CUevent *event, unsigned flags)
SUCCEEDS(cuEventDestroy_v2, CUevent event)
SUCCEEDS(cuStreamDestroy_v2, CUstream stream)
GIVES(cuMemcpy, fake_ran_on = sms_of(NULL), CUdeviceptr to, CUdeviceptr from, size_t bytes)
GIVES(cuGraphLaunch, fake_ran_on = graph ? *graph : 0, uint64_t *graph, CUstream stream)
SUCCEEDS(cuGraphLaunch_ptsz, void *graph, CUstream stream)
GIVES(cuStreamCreate, abort(), CUstream *stream, unsigned flags)
GIVES(cuStreamCreateWithPriority, *stream = (CUstream)next_stream++, CUstream *stream, unsigned flags, int priority)
GIVES(cuEventRecord, recorded = (uintptr_t)stream, CUevent event, CUstream stream)
GIVES(cuStreamWaitEvent, dprintf(2, "%lu waits for %lu\n", (uintptr_t)stream, recorded), CUstream stream, CUevent event, unsigned flags)
GIVES(cuFuncGetName, *name = (const char *)function, const char **name, CUfunction function)
GIVES(cuOccupancyMaxActiveClusters, *count = 5, int *count, CUfunction function, const CUlaunchConfig *config)
GIVES(cuCtxSynchronize_v2, usleep(getenv("FAKE_BUSY") ? 300000 : 0); dprintf(2, "drained %lu\n", (uintptr_t)context), CUcontext context)

GIVES(cuCtxGetDevResource, resource->sm_count = (uintptr_t)context, CUcontext context, CUdevResource *resource, int type)
GIVES(cuMemPoolCreate, *pool = (CUmemoryPool)next_key++, CUmemoryPool *pool, const void *properties)
GIVES(cuMemGetDefaultMemPool, *pool = (CUmemoryPool)next_key++, CUmemoryPool *pool, int *location, int type)
GIVES(cuMemAllocFromPoolAsync, pool_bytes += *pointer = bytes, CUdeviceptr *pointer, size_t bytes, CUmemoryPool pool, CUstream stream)

SUCCEEDS(cuThreadExchangeStreamCaptureMode, int *mode)
GIVES(cuStreamGetPriority, *priority = 0, CUstream stream, int *priority)
GIVES(cuStreamGetCtx, *context = (CUcontext)sms_of(stream), CUstream stream, CUcontext *context)
GIVES(cuGreenCtxStreamCreate, *stream = (CUstream)(1000 * (uintptr_t)green), CUstream *stream, CUgreenCtx green, unsigned flags, int priority)

CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc sms, CUdevice device, unsigned flags)
{
    *green = (CUgreenCtx)sms;
    return fake_greens < fake_most_greens ? (fake_greens++, 0) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuEventQuery(CUevent event)
{
    return fake_running ? CUDA_ERROR_NOT_READY : 0;
}

CUresult cuStreamQuery(CUstream stream)
{
    fake_bad_queries += (uintptr_t)stream == fake_capturing;
    return cuEventQuery(NULL);
}

/* A graph, its one node and its executable are each the SM count of a context. */
static void *graph_on(uint64_t sms)
{
    uint64_t *graph = malloc(sizeof *graph);
    *graph = sms;
    fake_graphs++;
    return graph;
}

GIVES(cuStreamBeginCapture_v2, fake_capturing = (uintptr_t)stream, CUstream stream, int mode)
GIVES(cuStreamEndCapture, fake_capturing = 0; *graph = graph_on(fake_ran_on), CUstream stream, CUgraph *graph)
GIVES(cuGraphClone, *copy = graph_on(*(uint64_t *)graph), CUgraph *copy, CUgraph graph)
GIVES(cuGraphInstantiateWithFlags, *exec = graph_on(*(uint64_t *)graph), CUgraphExec *exec, CUgraph graph, uint64_t flags)
GIVES(cuGraphDestroy, fake_graphs--; free(graph), CUgraph graph)
GIVES(cuGraphExecDestroy, fake_graphs--; free(exec), CUgraphExec exec)
SUCCEEDS(cuGraphExecUpdate_v2, CUgraphExec exec, CUgraph graph, void *result)
size_t fake_nodes = 1;
GIVES(cuGraphGetNodes, *count = fake_nodes; for (size_t i = 0; nodes && i < *count; i++) nodes[i] = (CUgraphNode)graph, CUgraph graph, CUgraphNode *nodes, size_t *count)
GIVES(cuGraphNodeGetType, *type = CU_GRAPH_NODE_TYPE_KERNEL, CUgraphNode node, int *type)
SUCCEEDS(cuGraphKernelNodeGetParams_v2, CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *parameters)
GIVES(cuGraphKernelNodeSetParams_v2, *(uint64_t *)node = (uintptr_t)current, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *parameters)

CUresult cuInit(unsigned flags)
{
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *injected = path ? dlopen(path, RTLD_NOW) : NULL;
    if (injected)
        ((int (*)(void))dlsym(injected, "InitializeInjection"))();
    return 0;
}

CUresult cuLaunchKernel(void *f, long a, long b, long c, long d, long e, long g, long h, CUstream stream, long i, long j)
{
    fake_ran_on = sms_of(stream);
    return a + b + c + d + e + g + h + i + j;
}

static CUresult future_cuCtxCreate(void)
{
    return 0;
}

CUresult cuDevSmResourceSplitByCount(CUdevResource *groups, unsigned *count, const CUdevResource *input,
                                     CUdevResource *remainder, unsigned flags, unsigned least)
{
    *count = flags ? 66 : 15;
    for (unsigned i = 0; i < *count; i++) {
        groups[i].sm_count = least;
        groups[i].internal[0] = i;
    }
    return 0;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *descriptor, CUdevResource *groups, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        dprintf(2, "group %d\n", groups[i].internal[0]);
    *descriptor = (CUdevResourceDesc)(uintptr_t)(count * groups[0].sm_count);
    return 0;
}

CUresult cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags, int *status)
{
    *address = !strcmp(name, "cuInit")             ? (void *)cuInit
               : !strcmp(name, "cuCtxSetCurrent")  ? (void *)cuCtxSetCurrent
               : !strcmp(name, "cuGetProcAddress") ? (version >= 12000 ? (void *)cuGetProcAddress_v2 : NULL)
               : !strcmp(name, "cuCtxCreate")      ? (version >= 99000   ? (void *)future_cuCtxCreate
                                                      : version >= 11040 ? NULL
                                                                         : (void *)cuCtxCreate_v2)
                                                   : NULL;
    return 0;
}
