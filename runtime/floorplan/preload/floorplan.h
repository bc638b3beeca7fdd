/* What the parts of the preload library share.
 *
 * The library does nothing until the process calls cuInit, asks NVML about memory or uses RTLD_DEEPBIND.
 */
#pragma once

#define _GNU_SOURCE
#include <stdbool.h>

#include "driver.h"
#include "groups.h"

#define EXPORT __attribute__((visibility("default")))
#define CUDA_LIBRARY "libcuda.so.1"
#define NVML_LIBRARY "libnvidia-ml.so.1"

/* fields.c */

#define MOST_TEXT 16384

/* Reads and closes a file. False if it is not open or cannot be read. */
bool read_fields(int file, char text[MOST_TEXT]);
/* The value of `key`, which ends at a newline, or NULL. */
const char *field(const char *text, const char *key);
bool field_is(const char *text, const char *key, const char *expected);
/* These read a list with commas in it, and give its length, or -1 if it is missing or not valid. */
int field_numbers(const char *text, const char *key, uint64_t *values, int most);
int field_groups(const char *text, const char *key, unsigned split_groups, groups *found);

/* assignment.c */

enum split { SPLIT_ALIGNED, SPLIT_FINE, SPLIT_WHOLE };

struct assignment {
    char gpu_uuid[64];
    enum split split;
    const char *owner;
    groups groups; /* for a borrower, when the process started, and without those that a resize added */
    unsigned split_groups, sm_count;
    unsigned max_sms; /* 0 unless it borrows */
    bool low_priority;
    uint64_t memory_bytes;
    int memory_file;
};

/* Takes the slot's lock and reads its file at the first call, or stops the process. */
const struct assignment *assignment(void);
/* For a process that only looks: the GPU, the memory and `max_sms`, with no lock taken. NULL if the slot is empty. */
const struct assignment *assignment_to_show(void);

/* The assignment has `max_sms`, so the process's work moves. */
extern bool borrowing;

/* Opens a file by its path from the slot. */
int open_beside(const char *name, int flags);

/* Tells the node, which reports it on the workload. `reason` is Held or Refused. */
void note(const char *reason, const char *sentence);

/* Prints why the process may not use the GPU, and ends it. */
_Noreturn void stop(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* interpose.c */

/* Whose process is stopped when it calls a version of a function that we do not know. */
enum vital { NOBODY, EVERYONE, BORROWERS };

struct hook {
    const char *symbol; /* as the driver exports it */
    const char *name;   /* as cuGetProcAddress knows it */
    int version;        /* the CUDA version in which `name` came to mean `symbol` */
    enum vital vital;
    void *wrapper;
    void *original;     /* kept once the driver's own table of symbols leads to the wrapper */
};

/* Defines a wrapper that programs reach by linking, by dlsym and by cuGetProcAddress alike. */
#define WRAPPER(symbol, name, version, vital, ...)                                                 \
    EXPORT CUresult symbol(__VA_ARGS__);                                                           \
    static struct hook hook_##symbol __attribute__((used, section("hooks"), aligned(8))) = {       \
        #symbol, #name, version, vital, (void *)symbol, NULL};                                     \
    CUresult symbol(__VA_ARGS__)
#define HOOK(symbol, name, version, ...) WRAPPER(symbol, name, version, EVERYONE, __VA_ARGS__)

struct hook *hook_of(const char *symbol);
/* The C library's dlsym, as called from this library. */
void *find_symbol(void *handle, const char *symbol);
void *driver_symbol(const char *symbol, void **cache);

/* The driver's own function, never our wrapper. */
#define DRIVER(symbol)                                                                                   \
    ({                                                                                                   \
        static void *cache_;                                                                             \
        (__typeof__(&symbol))(__atomic_load_n(&cache_, __ATOMIC_ACQUIRE) ?: driver_symbol(#symbol, &cache_)); \
    })

void require_success(const char *symbol, CUresult result);

/* A driver call without which the process cannot be confined. */
#define MUST(symbol, ...) require_success(#symbol, DRIVER(symbol)(__VA_ARGS__))

/* deepbind.c */

/* Call once the process has started CUDA. Stops it if a library of its could go round the wrappers. */
void check_deep_binding(void);

/* smcount.c */

EXPORT CUresult cuDeviceGetAttribute(int *value, int attribute, CUdevice device);

/* context.c */

/* Waits for the work of every context that the process has been given; false if the driver would not. */
bool synchronise_all(void);
EXPORT CUresult cuGreenCtxDestroy(CUgreenCtx green);
/* One more green context, on any groups of the assignment's split. */
CUresult green_on(groups set, CUgreenCtx *green, CUcontext *context);
/* False for a green context that the program made itself. */
bool is_standin(CUcontext context);

/* stopping.c */

/* Call once the process has a context. */
void stop_safely(void);
/* A signal is ending the process, and no more work may reach the GPU. */
extern bool stopping;
/* The same, asked by the node: the slot's hold file no longer says what it said when CUDA started. */
extern const volatile uint64_t *hold_now;
extern uint64_t hold_at_start;
void follow_hold_file(int file);
_Noreturn void wait_to_be_stopped(void);
/* Starts a thread that takes none of the program's signals. */
bool start_thread(void *(*run)(void *));

static inline bool is_held(void)
{
    return __atomic_load_n(&stopping, __ATOMIC_RELAXED) || *hold_now != hold_at_start;
}

/* activity.c */

uint64_t now_ns(void);
void activity_start(void);
void activity_end(void);
/* Call before a stream is destroyed, or with NULL before a context is. */
void activity_forget(CUstream stream);
void activity_borrow(groups set);
void activity_pin(void);
void activity_wake(void);
/* Whether a neighbour's activity file says so. One that cannot be read does not. */
bool is_idle(int file, uint64_t now);
void count_captures(int change);
bool capturing_anywhere(void);

/* Cleared at each tick that finds nothing running. */
extern CUstream last_launch;

static inline void launched_on(CUstream stream)
{
    CUstream before = __atomic_load_n(&last_launch, __ATOMIC_RELAXED);
    __atomic_store_n(&last_launch, stream ?: CU_STREAM_LEGACY, __ATOMIC_RELAXED);
    if (!before)
        activity_wake();
}

/* lanes.c */

/* What a call does with its stream. */
enum work {
    LAUNCHES,
    COPIES, /* or anything else for which the driver may use SMs */
    MARKS_ORDER,
    FOLLOWS, /* makes it wait for an event */
    WAITS,   /* queues nothing */
    AT_HOME, /* needs the program's own stream */
};

struct turn {
    struct lane *lane;
    CUgraphExec graph; /* the one that is launched, which lane_enter may replace */
    int place;
    unsigned weight;
    bool waits;
};

/* Gives the stream that the call must use. If it sets `turn->lane`, lane_leave must follow the call. */
CUstream lane_enter(struct turn *turn, CUstream stream, enum work work);
void lane_leave(struct turn *turn);
/* Call before a context or a stream is destroyed, or with neither before a reset. */
void lanes_forget(CUcontext context, CUstream stream);

/* ordering.c */

/* The process borrows, or has a blocking stream. */
extern bool steering;
CUstream before_work(struct turn *turn, CUstream stream, enum work work);
void after_work(struct turn *turn, CUstream named);
/* Forgets the streams of a context that is about to be destroyed. */
void order_forget(CUcontext context);

/* Makes a call that uses a stream. `stream` is a variable, and holds the one to use while `call` is made. */
#define IN_TURN(turn, stream, work, call)                 \
    ({                                                    \
        CUstream named_ = stream;                         \
        if (is_held())                                    \
            wait_to_be_stopped();                         \
        if (__atomic_load_n(&steering, __ATOMIC_RELAXED)) \
            stream = before_work(&turn, named_, work);    \
        CUresult result_ = (call);                        \
        if (work == LAUNCHES && result_ == CUDA_SUCCESS)  \
            launched_on(stream);                          \
        if (__atomic_load_n(&steering, __ATOMIC_RELAXED)) \
            after_work(&turn, named_);                    \
        stream = named_;                                  \
        result_;                                          \
    })

#define IN_ORDER(stream, work, call)        \
    ({                                      \
        struct turn turn_;                  \
        turn_.lane = NULL;                  \
        turn_.graph = NULL;                 \
        IN_TURN(turn_, stream, work, call); \
    })

CUstream thread_stream(void);

/* The stream that the driver is given for one that the program names. */
static inline CUstream real_stream(CUstream stream)
{
    return stream == CU_STREAM_PER_THREAD ? thread_stream() : stream;
}

/* budget.c: the container's memory limit, shared by its processes. */

/* Records that this process uses `bytes`, unless that is more than before and the container would pass its limit. */
bool budget_claim(uint64_t bytes);
/* Records that this process uses `bytes`, whatever the limit. */
void budget_record(uint64_t bytes);
/* What all processes of the container use together. */
uint64_t budget_used(void);
/* The same from any descriptor of the memory file, with no lock taken. */
uint64_t budget_seen(int file);

/* memory.c */

/* What a context and the code loaded into it take. Under MPS on an H100, a PyTorch process holds 616 MiB at its
 * first kernel and 690 MiB once it has used cuBLAS and cuDNN. */
#define CONTEXT_BYTES ((uint64_t)768 << 20)

/* What the container uses, with this process's pools measured afresh. */
uint64_t memory_used(void);
/* Charges a new primary context to the container; false if it does not fit. */
bool memory_open(void);
/* Forgets what a reset of the primary context has freed. */
void memory_reset(void);
