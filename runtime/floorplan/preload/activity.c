/* Publishes when the tenant has work on the GPU, for the node's metrics and for neighbours that borrow its SMs.
 *
 * Under MPS the driver charges all work to the server. So a thread asks, at each tick, whether the stream of the last
 * launch is still running. A process with nothing running makes no driver call.
 */
#include "borrowing.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define TICK_NS 4000000
/* Longer than a server pauses between two steps of one answer, and than a tick that comes late. */
#define LINGER_NS (3 * TICK_NS)
#define MAGIC "fpactiv1"

/* All processes of the container map one file. Times are those of CLOCK_MONOTONIC. */
static struct published {
    char magic[8];
    uint64_t busy_until;
    uint64_t counted_until; /* so that two busy processes count once */
    uint64_t busy_ns;
    uint64_t pinned;
    uint64_t borrowed_ns[MAX_GROUPS];
} *published;

CUstream last_launch;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* held while the driver is asked */
static CUcontext launched_in;
static groups borrowed;
static int captures;
static bool ended;

uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* The lender can shorten its file, which would kill a reader that had mapped it. */
bool is_idle(int file, uint64_t now)
{
    struct {
        char magic[8];
        uint64_t busy_until;
    } head;
    return pread(file, &head, sizeof head, 0) == sizeof head && memcmp(head.magic, MAGIC, 8) == 0 &&
           head.busy_until < now;
}

static void stay_busy(uint64_t now)
{
    __atomic_store_n(&published->busy_until, now + LINGER_NS, __ATOMIC_RELAXED);
}

void activity_wake(void)
{
    CUcontext context = NULL;
    if (!published)
        return;
    stay_busy(now_ns());
    DRIVER(cuCtxGetCurrent)(&context);
    __atomic_store_n(&launched_in, context, __ATOMIC_RELAXED);
}

void activity_borrow(groups set)
{
    for (int i = 0; i < GROUP_WORDS; i++)
        __atomic_store_n(&borrowed.bits[i], set.bits[i], __ATOMIC_RELAXED);
}

void activity_pin(void)
{
    if (published)
        __atomic_store_n(&published->pinned, 1, __ATOMIC_RELAXED);
}

static void count(uint64_t since, uint64_t now)
{
    uint64_t counted = __atomic_exchange_n(&published->counted_until, now, __ATOMIC_RELAXED);
    since = counted > since ? counted : since;
    if (since >= now)
        return;
    __atomic_add_fetch(&published->busy_ns, now - since, __ATOMIC_RELAXED);
    for (unsigned group = 0; borrowing && group < MAX_GROUPS; group++)
        if (has_group(borrowed, group))
            __atomic_add_fetch(&published->borrowed_ns[group], now - since, __ATOMIC_RELAXED);
}

static bool is_running(CUstream stream)
{
    CUcontext context = __atomic_load_n(&launched_in, __ATOMIC_RELAXED);
    if (!context || DRIVER(cuCtxPushCurrent_v2)(context) != CUDA_SUCCESS)
        return false;
    bool running = DRIVER(cuStreamQuery)(stream) == CUDA_ERROR_NOT_READY;
    DRIVER(cuCtxPopCurrent_v2)(&context);
    return running;
}

/* To ask about a stream that is being captured would spoil the capture. */
static void sample(uint64_t since, uint64_t now)
{
    if (captures) {
        stay_busy(now);
        return;
    }
    CUstream stream = __atomic_exchange_n(&last_launch, NULL, __ATOMIC_SEQ_CST);
    if (!stream || !is_running(stream))
        return;
    __atomic_compare_exchange_n(&last_launch, &(CUstream){NULL}, stream, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    stay_busy(now);
    count(since, now);
}

static void *watch(void *unused)
{
    for (uint64_t since = now_ns(), now;; since = now) {
        usleep(TICK_NS / 1000);
        pthread_mutex_lock(&mutex);
        now = now_ns();
        bool over = ended || is_held();
        if (!over)
            sample(since, now);
        pthread_mutex_unlock(&mutex);
        if (over)
            return unused;
    }
}

void activity_start(void)
{
    int file = open_beside("activity", O_RDWR);
    file = file < 0 ? open_beside("../activity", O_RDWR) : file;
    if (file < 0)
        return;
    void *mapped = lseek(file, 0, SEEK_END) < (off_t)sizeof *published
                       ? MAP_FAILED
                       : mmap(NULL, sizeof *published, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapped == MAP_FAILED)
        return;
    published = mapped;
    start_thread(watch);
}

void activity_end(void)
{
    pthread_mutex_lock(&mutex);
    ended = true;
    pthread_mutex_unlock(&mutex);
}

void activity_forget(CUstream stream)
{
    pthread_mutex_lock(&mutex);
    if (stream) {
        __atomic_compare_exchange_n(&last_launch, &stream, NULL, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    } else {
        __atomic_store_n(&last_launch, NULL, __ATOMIC_SEQ_CST);
        __atomic_store_n(&launched_in, NULL, __ATOMIC_RELAXED);
    }
    pthread_mutex_unlock(&mutex);
}

void count_captures(int change)
{
    pthread_mutex_lock(&mutex);
    __atomic_add_fetch(&captures, change, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&mutex);
}

bool capturing_anywhere(void)
{
    return __atomic_load_n(&captures, __ATOMIC_RELAXED) > 0;
}
