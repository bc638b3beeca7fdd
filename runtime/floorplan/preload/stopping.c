/* Lets the process's GPU work finish before the process ends.
 *
 * When an MPS client dies with kernels in flight, they run on in memory that is gone, and that fault stops every
 * client of the server. So exit() and the signals that ask a process to end wait for the GPU first.
 */
#include "floorplan.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* A kernel may wait for the host for ever. This is less than a pod's default grace period. */
#define PATIENCE_S 20
/* Ample for a thread that was already inside a launch to queue it. */
#define SETTLE_US 20000
/* What the hold file says, from an MPS pod that is older than that file. */
#define HOLD_SIGNAL 61

bool stopping;
uint64_t hold_at_start;
const volatile uint64_t *hold_now = &hold_at_start;

static pid_t owner; /* a forked child has neither our thread nor a GPU context */
static sem_t asked, drained;
static volatile sig_atomic_t fatal_signal;

static void *drain(void *unused)
{
    activity_end();
    /* A context cannot be synchronised while a graph is being captured, so time is all that can be given. */
    for (int pass = 0; pass < (stopping ? 2 : 1); pass++) {
        if (stopping)
            usleep(SETTLE_US);
        if (!synchronise_all())
            sleep(1);
    }
    sem_post(&drained);
    return unused;
}

static void wait_for_the_gpu(void)
{
    pthread_t thread;
    struct timespec deadline;
    if (getpid() != owner || pthread_create(&thread, NULL, drain, NULL) != 0)
        return;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += PATIENCE_S;
    while (sem_timedwait(&drained, &deadline) != 0 && errno == EINTR)
        ;
}

static void die_of(int number)
{
    signal(number, SIG_DFL);
    kill(getpid(), number);
}

static void *await_signal(void *unused)
{
    while (sem_wait(&asked) != 0)
        ;
    __atomic_store_n(&stopping, true, __ATOMIC_SEQ_CST);
    wait_for_the_gpu();
    die_of(fatal_signal);
    return unused;
}

static void on_signal(int number)
{
    struct sigaction current;
    int saved = errno;
    /* A handler that the program set later may call the one that it replaced. The signal is then the program's. */
    if (sigaction(number, NULL, &current) == 0 && current.sa_handler == on_signal) {
        fatal_signal = number;
        if (getpid() == owner)
            sem_post(&asked);
        else
            die_of(number);
    }
    errno = saved;
}

static void hold(int number)
{
    (void)number;
    __atomic_store_n(&stopping, true, __ATOMIC_SEQ_CST);
}

static void handle_unless_taken(int number, void (*handler)(int))
{
    struct sigaction current;
    if (sigaction(number, NULL, &current) == 0 && current.sa_handler == SIG_DFL)
        sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

bool start_thread(void *(*run)(void *))
{
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failed = pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !failed;
}

void stop_safely(void)
{
    static const int signals[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};

    owner = getpid();
    sem_init(&asked, 0, 0);
    sem_init(&drained, 0, 0);
    atexit(wait_for_the_gpu);
    handle_unless_taken(HOLD_SIGNAL, hold);
    /* The kernel drops signals for which a container's first process has no handler. */
    if (owner == 1 || !start_thread(await_signal))
        return;
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        handle_unless_taken(signals[i], on_signal);
}

/* The node writes to the file when the process must start no more work, but stay awake for terminate_client. A
 * signal cannot say that to every program: Go's runtime takes them all. An older plugin's slot has no such file. */
void follow_hold_file(int file)
{
    const uint64_t *word = mmap(NULL, sizeof *word, PROT_READ, MAP_SHARED, file, 0);
    if (word == MAP_FAILED)
        return;
    close(file);
    hold_at_start = *word;
    __atomic_store_n(&hold_now, word, __ATOMIC_RELEASE);
}

void wait_to_be_stopped(void)
{
    for (;;)
        pause();
}
