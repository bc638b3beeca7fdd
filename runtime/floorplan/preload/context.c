/* Puts a green context on the assigned SMs in the place of every context that the process would use. */
#include "floorplan.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct green {
    CUgreenCtx green;
    CUcontext context;
    struct green *next;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static CUcontext primary;    /* the real one, on all SMs; never made current */
static struct green standin; /* takes the primary context's place */
static CUcontext retired;    /* the stand-in before a reset, which callers may still name */
static struct green *created; /* stand-ins for cuCtxCreate */
static bool splits_itself;    /* the program may have green contexts of its own */

EXPORT CUresult cuDeviceGetDevResource(CUdevice, CUdevResource *, int);
EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext *, CUdevice);
EXPORT CUresult cuCtxPushCurrent_v2(CUcontext);

static bool whole_gpu(void)
{
    return assignment()->split == SPLIT_WHOLE;
}

/* Repeats the split that the prober measured, and combines some of its groups. Call with the mutex held. */
static CUresult describe(groups set, CUdevResourceDesc *descriptor)
{
    static CUdevResource split[MAX_GROUPS], chosen[MAX_GROUPS];
    const struct assignment *mine = assignment();
    bool aligned = mine->split == SPLIT_ALIGNED;
    CUdevResource all = {0};
    unsigned count = MAX_GROUPS, taken = 0, sms = 0;

    MUST(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
    MUST(cuDevSmResourceSplitByCount, split, &count, &all, NULL,
         aligned ? 0 : CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, aligned ? 8 : 2);
    if (count != mine->split_groups)
        stop("the driver splits this GPU into %u groups, but it was probed with %u", count, mine->split_groups);
    for (unsigned group = 0; group < count; group++) {
        if (has_group(set, group))
            chosen[taken++] = split[group];
        sms += has_group(mine->groups, group) ? split[group].sm_count : 0;
    }
    if (sms != mine->sm_count)
        stop("the assigned groups hold %u SMs, but the assignment lists %u", sms, mine->sm_count);
    return DRIVER(cuDevResourceGenerateDesc)(descriptor, chosen, taken);
}

/* A read holds room in its SM's L1 cache until memory answers. With the smallest L1, fewer reads stand in the queues
 * that all tenants share. It is the driver's own hint, and changes no kernel and no launch. */
static void pace_if_asked(CUcontext context)
{
    const char *traffic = getenv("FLOORPLAN_MEMORY_TRAFFIC");
    if (!traffic || strcmp(traffic, "Paced") != 0)
        return;
    MUST(cuCtxPushCurrent_v2, context);
    MUST(cuCtxSetCacheConfig, CU_FUNC_CACHE_PREFER_SHARED);
    MUST(cuCtxPopCurrent_v2, &context);
}

static CUresult make_from(CUdevResourceDesc descriptor, CUgreenCtx *green, CUcontext *context)
{
    CUresult result = DRIVER(cuGreenCtxCreate)(green, descriptor, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    if (result == CUDA_SUCCESS) {
        MUST(cuCtxFromGreenCtx, context, *green);
        pace_if_asked(*context);
    }
    return result;
}

static CUresult make_green(struct green *made)
{
    CUdevResourceDesc descriptor;
    require_success("cuDevResourceGenerateDesc", describe(assignment()->groups, &descriptor));
    return make_from(descriptor, &made->green, &made->context);
}

CUresult green_on(groups set, CUgreenCtx *green, CUcontext *context)
{
    CUdevResourceDesc descriptor;
    pthread_mutex_lock(&mutex);
    CUresult result = describe(set, &descriptor) ?: make_from(descriptor, green, context);
    if (result == CUDA_SUCCESS && *context == retired)
        retired = NULL;
    pthread_mutex_unlock(&mutex);
    return result;
}

bool is_standin(CUcontext context)
{
    pthread_mutex_lock(&mutex);
    bool found = context == standin.context || context == primary;
    for (struct green *each = created; each; each = each->next)
        found |= each->context == context;
    pthread_mutex_unlock(&mutex);
    return found;
}

static void start_watching(void)
{
    stop_safely();
    activity_start();
}

/* Builds the stand-in if there is none. A failure, such as a lack of memory, is the caller's to report. */
static CUresult ensure_standin(void)
{
    CUresult result = CUDA_SUCCESS;
    if (__atomic_load_n(&standin.context, __ATOMIC_ACQUIRE))
        return result;
    pthread_mutex_lock(&mutex);
    if (!standin.context) {
        struct green made = {0};
        result = memory_open() ? DRIVER(cuDevicePrimaryCtxRetain)(&primary, 0) : CUDA_ERROR_OUT_OF_MEMORY;
        if (result == CUDA_SUCCESS && whole_gpu())
            made.context = primary;
        else if (result == CUDA_SUCCESS)
            result = make_green(&made);
        if (result == CUDA_SUCCESS) {
            static pthread_once_t once = PTHREAD_ONCE_INIT;
            pthread_once(&once, start_watching);
            standin.green = made.green;
            __atomic_store_n(&standin.context, made.context, __ATOMIC_RELEASE);
        }
    }
    pthread_mutex_unlock(&mutex);
    return result;
}

/* The CUDA runtime can get the primary context by a private route, so it is also swapped where it is used. */
static CUresult confine(CUcontext *context)
{
    CUresult result = *context ? ensure_standin() : CUDA_SUCCESS;
    if (*context && (*context == primary || *context == retired))
        *context = standin.context;
    return result;
}

HOOK(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, 7000, CUcontext *context, CUdevice device)
{
    CUresult result = ensure_standin() ?: DRIVER(cuDevicePrimaryCtxRetain)(context, device);
    return result ?: confine(context);
}

HOOK(cuCtxSetCurrent, cuCtxSetCurrent, 4000, CUcontext context)
{
    return confine(&context) ?: DRIVER(cuCtxSetCurrent)(context);
}

HOOK(cuCtxPushCurrent_v2, cuCtxPushCurrent, 4000, CUcontext context)
{
    return confine(&context) ?: DRIVER(cuCtxPushCurrent_v2)(context);
}

HOOK(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, CUdevice device)
{
    if (device == 0) {
        activity_forget(NULL);
        lanes_forget(NULL, NULL);
    }
    pthread_mutex_lock(&mutex);
    if (standin.context && device == 0) {
        CUcontext current = NULL;
        DRIVER(cuCtxGetCurrent)(&current);
        if (standin.green && current == standin.context)
            DRIVER(cuCtxSetCurrent)(NULL);
        order_forget(standin.context);
        if (standin.green)
            DRIVER(cuGreenCtxDestroy)(standin.green);
        DRIVER(cuDevicePrimaryCtxRelease_v2)(0);
        retired = standin.context;
        standin = (struct green){0};
        memory_reset();
    }
    CUresult result = DRIVER(cuDevicePrimaryCtxReset_v2)(device);
    pthread_mutex_unlock(&mutex);
    return result;
}

HOOK(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 7000, CUdevice device)
{
    return cuDevicePrimaryCtxReset_v2(device);
}

/* Green contexts that the process makes itself are split from the partition, not from the device. */
HOOK(cuDeviceGetDevResource, cuDeviceGetDevResource, 12040, CUdevice device, CUdevResource *resource, int type)
{
    if (whole_gpu() || device != 0 || type != CU_DEV_RESOURCE_TYPE_SM)
        return DRIVER(cuDeviceGetDevResource)(device, resource, type);
    __atomic_store_n(&splits_itself, true, __ATOMIC_RELAXED);
    return ensure_standin() ?: DRIVER(cuGreenCtxGetDevResource)(standin.green, resource, type);
}

/* Synchronising the primary context covers the program's own green contexts, so its stand-in must too. The work of
 * any context of a borrower may be in another. */
static bool covers_others(CUcontext context)
{
    if (!borrowing && !__atomic_load_n(&splits_itself, __ATOMIC_RELAXED))
        return false;
    if (!context)
        DRIVER(cuCtxGetCurrent)(&context);
    return context && primary && (borrowing || context == standin.context);
}

HOOK(cuCtxRecordEvent, cuCtxRecordEvent, 12050, CUcontext context, CUevent event)
{
    return DRIVER(cuCtxRecordEvent)(covers_others(context) ? primary : context, event);
}

HOOK(cuCtxWaitEvent, cuCtxWaitEvent, 12050, CUcontext context, CUevent event)
{
    return DRIVER(cuCtxWaitEvent)(covers_others(context) ? primary : context, event);
}

HOOK(cuCtxSynchronize_v2, cuCtxSynchronize, 13000, CUcontext context)
{
    return DRIVER(cuCtxSynchronize_v2)(covers_others(context) ? primary : context);
}

HOOK(cuCtxSynchronize, cuCtxSynchronize, 2000, void)
{
    return covers_others(NULL) ? DRIVER(cuCtxSynchronize_v2)(primary) : DRIVER(cuCtxSynchronize)();
}

bool synchronise_all(void)
{
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&mutex);
    for (struct green *each = created; each; each = each->next)
        result = DRIVER(cuCtxSynchronize_v2)(each->context) ?: result;
    if (standin.context)
        result = cuCtxSynchronize_v2(standin.context) ?: result;
    pthread_mutex_unlock(&mutex);
    return result == CUDA_SUCCESS || result == CUDA_ERROR_DEINITIALIZED;
}

static CUresult create_context(CUcontext *context, unsigned flags, CUdevice device)
{
    if (!context || device != 0)
        return CUDA_ERROR_INVALID_VALUE;
    struct green *made = calloc(1, sizeof *made);
    CUresult result = made ? ensure_standin() : CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&mutex);
    if (result == CUDA_SUCCESS && (result = make_green(made)) == CUDA_SUCCESS) {
        made->next = created;
        created = made;
        *context = made->context;
        if (*context == retired)
            retired = NULL;
    }
    pthread_mutex_unlock(&mutex);
    if (result != CUDA_SUCCESS) {
        free(made);
        return result;
    }
    result = DRIVER(cuCtxPushCurrent_v2)(*context);
    if (flags)
        DRIVER(cuCtxSetFlags)(flags); /* scheduling hints; the context works without them */
    return result;
}

HOOK(cuCtxCreate_v2, cuCtxCreate, 3020, CUcontext *context, unsigned flags, CUdevice device)
{
    return whole_gpu() ? DRIVER(cuCtxCreate_v2)(context, flags, device) : create_context(context, flags, device);
}

/* CUDA 3.1's copies, with 32-bit pointers, are not wrapped, and work only in the kind of context that this made. */
HOOK(cuCtxCreate, cuCtxCreate, 2000, CUcontext *context, unsigned flags, CUdevice device)
{
    return cuCtxCreate_v2(context, flags, device);
}

/* An SM count asked for through execution affinity is not honoured: the context gets the partition. */
HOOK(cuCtxCreate_v3, cuCtxCreate, 11040, CUcontext *context, void *affinity, int count, unsigned flags,
     CUdevice device)
{
    return whole_gpu() ? DRIVER(cuCtxCreate_v3)(context, affinity, count, flags, device)
                       : create_context(context, flags, device);
}

HOOK(cuCtxCreate_v4, cuCtxCreate, 12050, CUcontext *context, void *parameters, unsigned flags, CUdevice device)
{
    return whole_gpu() ? DRIVER(cuCtxCreate_v4)(context, parameters, flags, device)
                       : create_context(context, flags, device);
}

HOOK(cuCtxDestroy_v2, cuCtxDestroy, 4000, CUcontext context)
{
    activity_forget(NULL);
    if (context)
        lanes_forget(context, NULL);
    pthread_mutex_lock(&mutex);
    struct green **link = &created;
    while (*link && (*link)->context != context)
        link = &(*link)->next;
    struct green *made = *link;
    if (made)
        *link = made->next;
    pthread_mutex_unlock(&mutex);
    if (!made)
        return DRIVER(cuCtxDestroy_v2)(context);

    CUcontext current = NULL;
    DRIVER(cuCtxGetCurrent)(&current);
    if (current == context)
        DRIVER(cuCtxPopCurrent_v2)(&current);
    order_forget(context);
    CUresult result = DRIVER(cuGreenCtxDestroy)(made->green);
    free(made);
    return result;
}

/* A context of the program's own takes its streams with it. */
WRAPPER(cuGreenCtxDestroy, cuGreenCtxDestroy, 12040, NOBODY, CUgreenCtx green)
{
    CUcontext context = NULL;
    activity_forget(NULL);
    if (borrowing && DRIVER(cuCtxFromGreenCtx)(&context, green) == CUDA_SUCCESS)
        lanes_forget(context, NULL);
    return DRIVER(cuGreenCtxDestroy)(green);
}
