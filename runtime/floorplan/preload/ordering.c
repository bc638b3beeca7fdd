/* Keeps the legacy default stream's ordering, which a green context drops.
 *
 * CUDA promises that work on the legacy stream waits for all blocking streams, and they for it. In a green
 * context every stream is non-blocking, so such a program would race in silence. Here each piece of work is
 * made to wait, through an event, for what the promise names. Until a program has a blocking stream or uses
 * its per-thread one, which PyTorch does not, that costs one test of a flag.
 */
#include "floorplan.h"

#include <pthread.h>
#include <stdlib.h>

struct blocking {
    CUstream stream;
    CUcontext context;
    pthread_t owner;      /* the thread whose default stream it is, or 0 */
    bool ahead;           /* it has work for which the legacy stream has not been told to wait */
    uint64_t legacy_seen; /* `legacy_work` when it last waited for the legacy stream */
};

EXPORT CUresult cuCtxPushCurrent_v2(CUcontext);

bool steering;

static bool ordering_needed;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct blocking *streams;
static size_t count;
static uint64_t legacy_work = 1;

static bool is_legacy(CUstream stream)
{
    return stream == NULL || stream == CU_STREAM_LEGACY;
}

static struct blocking *find(CUstream stream)
{
    for (size_t i = 0; i < count; i++)
        if (streams[i].stream == stream)
            return &streams[i];
    return NULL;
}

static CUcontext current_context(void)
{
    CUcontext context = NULL;
    DRIVER(cuCtxGetCurrent)(&context);
    return context;
}

static bool capturing(CUstream stream)
{
    int status = 0;
    return DRIVER(cuStreamIsCapturing)(stream, &status) != CUDA_SUCCESS || status;
}

#define ON_LANE(stream, call)                                 \
    ({                                                        \
        struct turn turn_ = {0};                              \
        if (borrowing)                                        \
            stream = lane_enter(&turn_, stream, MARKS_ORDER); \
        CUresult result_ = (call);                            \
        if (turn_.lane)                                       \
            lane_leave(&turn_);                               \
        result_;                                              \
    })

/* Makes `waiter` wait for what `leader` holds now. Work that is being captured into a graph takes no part.
 * A failure here is a broken context, which the program's own call reports. */
static bool follow(CUstream waiter, CUstream leader)
{
    CUevent event;
    if (capturing(waiter) || capturing(leader) ||
        DRIVER(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS)
        return false;
    CUresult result = ON_LANE(leader, DRIVER(cuEventRecord)(event, leader))
                          ?: ON_LANE(waiter, DRIVER(cuStreamWaitEvent)(waiter, event, 0));
    DRIVER(cuEventDestroy_v2)(event);
    return result == CUDA_SUCCESS;
}

static void catch_up(struct blocking *leader)
{
    if (leader->ahead && leader->context == current_context())
        leader->ahead = !follow(CU_STREAM_LEGACY, leader->stream);
}

static void order_before(CUstream stream)
{
    struct blocking *waiter;
    pthread_mutex_lock(&mutex);
    if (is_legacy(stream)) {
        for (size_t i = 0; i < count; i++)
            catch_up(&streams[i]);
    } else if ((waiter = find(stream)) && waiter->legacy_seen != legacy_work) {
        if (waiter->context == current_context() && follow(stream, CU_STREAM_LEGACY))
            waiter->legacy_seen = legacy_work;
    }
    pthread_mutex_unlock(&mutex);
}

/* Work is noted only once it is queued, or another thread could wait too early and take that for done. */
static void order_after(CUstream stream)
{
    struct blocking *leader;
    pthread_mutex_lock(&mutex);
    if (is_legacy(stream))
        legacy_work++;
    else if ((leader = find(stream)))
        leader->ahead = true;
    pthread_mutex_unlock(&mutex);
}

CUstream before_work(struct turn *turn, CUstream stream, enum work work)
{
    if (__atomic_load_n(&ordering_needed, __ATOMIC_RELAXED))
        order_before(stream);
    return borrowing ? lane_enter(turn, stream, work) : stream;
}

void after_work(struct turn *turn, CUstream named)
{
    if (turn->lane)
        lane_leave(turn);
    if (__atomic_load_n(&ordering_needed, __ATOMIC_RELAXED))
        order_after(named);
}

void order_forget(CUcontext context)
{
    pthread_mutex_lock(&mutex);
    for (size_t i = count; i--;)
        if (streams[i].context == context)
            streams[i] = streams[--count];
    pthread_mutex_unlock(&mutex);
}

HOOK(cuStreamCreateWithPriority, cuStreamCreateWithPriority, 5050, CUstream *stream, unsigned flags, int priority)
{
    if (flags & CU_STREAM_NON_BLOCKING || assignment()->split == SPLIT_WHOLE)
        return DRIVER(cuStreamCreateWithPriority)(stream, flags, priority);
    CUresult result = DRIVER(cuStreamCreateWithPriority)(stream, flags | CU_STREAM_NON_BLOCKING, priority);
    if (result != CUDA_SUCCESS)
        return result;
    pthread_mutex_lock(&mutex);
    streams = realloc(streams, (count + 1) * sizeof *streams);
    if (!streams)
        stop("the host is out of memory");
    streams[count++] = (struct blocking){.stream = *stream, .context = current_context()};
    __atomic_store_n(&ordering_needed, true, __ATOMIC_RELAXED);
    __atomic_store_n(&steering, true, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&mutex);
    return CUDA_SUCCESS;
}

HOOK(cuStreamCreate, cuStreamCreate, 2000, CUstream *stream, unsigned flags)
{
    return cuStreamCreateWithPriority(stream, flags, 0);
}

HOOK(cuStreamDestroy_v2, cuStreamDestroy, 4000, CUstream stream)
{
    pthread_mutex_lock(&mutex);
    struct blocking *leaving = find(stream);
    if (leaving) {
        /* Its work outlives it. A thread that is ending may have lost its context already. */
        bool pushed = leaving->context != current_context() && !DRIVER(cuCtxPushCurrent_v2)(leaving->context);
        catch_up(leaving);
        if (pushed)
            DRIVER(cuCtxPopCurrent_v2)(&(CUcontext){0});
        *leaving = streams[--count];
    }
    pthread_mutex_unlock(&mutex);
    if (!is_legacy(stream)) {
        activity_forget(stream);
        lanes_forget(NULL, stream);
    }
    return DRIVER(cuStreamDestroy_v2)(stream);
}

HOOK(cuStreamDestroy, cuStreamDestroy, 2000, CUstream stream)
{
    return cuStreamDestroy_v2(stream);
}

/* The driver refuses the per-thread default stream in a green context, so each thread gets a blocking stream. */

static pthread_key_t has_stream;

static CUstream own_stream(CUcontext context)
{
    CUstream stream = NULL;
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < count; i++)
        if (streams[i].owner == pthread_self() && (!context || streams[i].context == context))
            stream = streams[i].stream;
    pthread_mutex_unlock(&mutex);
    return stream;
}

static void end_thread(void *unused)
{
    (void)unused;
    for (CUstream stream; (stream = own_stream(NULL));)
        cuStreamDestroy_v2(stream);
}

static void make_key(void)
{
    pthread_key_create(&has_stream, end_thread);
}

CUstream thread_stream(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CUcontext context = current_context();
    if (!context || assignment()->split == SPLIT_WHOLE)
        return CU_STREAM_PER_THREAD;
    CUstream stream = own_stream(context);
    if (stream)
        return stream;
    if (cuStreamCreate(&stream, 0) != CUDA_SUCCESS)
        return CU_STREAM_PER_THREAD;
    pthread_mutex_lock(&mutex);
    find(stream)->owner = pthread_self();
    pthread_mutex_unlock(&mutex);
    pthread_once(&once, make_key);
    pthread_setspecific(has_stream, stream);
    return stream;
}
