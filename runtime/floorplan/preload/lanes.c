/* Sends the work of each of a borrower's streams to the place where it may run now.
 *
 * A lane is in one place at a time. When it moves, its stream in the new place waits for the one in the old, so the
 * program's order holds. Work that is already queued stays where it is, and the window bounds how much that can be.
 */
#include "borrowing.h"

#include <stdlib.h>
#include <unistd.h>

/* The window counts kernels. One on SMs that are lent only while idle counts as many, since their owner may wake. */
#define MARKS 4
#define MARK_WEIGHT 256
#define IDLE_LOAN_WEIGHT 32
/* Queued work may wait for this very thread. After so long, it goes on with its own SMs only. */
#define PATIENCE_NS 200000000
#define POLL_US 20
/* A server replays one long graph for each token, with a few kernels around it, and reads a prompt kernel by kernel
 * or in short graphs. So a burst begins once this many kernels have followed the last long graph. */
#define LONG_GRAPH_NODES 64
#define BURST_KERNELS 32

struct lane {
    pthread_mutex_t mutex;
    CUcontext context;
    bool foreign; /* it belongs to a green context of the program's own */
    int at;
    CUstream streams[MOST_PLACES]; /* at home, the program's */
    CUevent moving, marks[MARKS];
    unsigned weights[MARKS], oldest, marked, in_flight, unmarked;
    unsigned streak; /* kernels since the last long graph */
    bool stalled;
    struct lane *next;
};

static struct lane *lanes;

/* Each context has a legacy stream of its own. */
static struct lane *lane_of(CUstream stream)
{
    CUcontext context = NULL;
    stream = stream ?: CU_STREAM_LEGACY;
    if (stream == CU_STREAM_PER_THREAD ||
        (stream == CU_STREAM_LEGACY && (DRIVER(cuCtxGetCurrent)(&context) || !context)))
        return NULL;
    pthread_mutex_lock(&borrowing_mutex);
    struct lane *lane = lanes;
    while (lane && (lane->streams[HOME] != stream || (context && lane->context != context)))
        lane = lane->next;
    if (!lane && (context || DRIVER(cuStreamGetCtx)(stream, &context) == CUDA_SUCCESS)) {
        if (!(lane = malloc(sizeof *lane)))
            stop("the host is out of memory");
        *lane = (struct lane){PTHREAD_MUTEX_INITIALIZER, context, !is_standin(context), .streams = {stream}};
        lane->next = lanes;
        lanes = lane;
    }
    pthread_mutex_unlock(&borrowing_mutex);
    return lane;
}

/* The program's thread may have any context current, or none. */
static void pop_context(CUcontext *context)
{
    DRIVER(cuCtxPopCurrent_v2)(context);
}

#define IN_CONTEXT_OF(lane)                                                      \
    CUcontext pushed_ __attribute__((cleanup(pop_context))) = (lane)->context; \
    DRIVER(cuCtxPushCurrent_v2)(pushed_);                                        \
    UNSEEN_BY_CAPTURES

static CUresult record(CUevent *event, CUstream stream)
{
    CUresult result = *event ? CUDA_SUCCESS : DRIVER(cuEventCreate)(event, CU_EVENT_DISABLE_TIMING);
    return result ?: DRIVER(cuEventRecord)(*event, stream);
}

/* A lane that cannot move stays. That is a broken context or a lack of memory, which the program's calls report. */
static void move(struct lane *lane, int to)
{
    if (lane->at == to)
        return;
    IN_CONTEXT_OF(lane);
    int priority = 0;
    if (!lane->streams[to]) {
        DRIVER(cuStreamGetPriority)(lane->streams[HOME], &priority);
        DRIVER(cuGreenCtxStreamCreate)(&lane->streams[to], places[to].green, CU_STREAM_NON_BLOCKING, priority);
    }
    to = lane->streams[to] ? to : HOME;
    if (record(&lane->moving, lane->streams[lane->at]) == CUDA_SUCCESS &&
        DRIVER(cuStreamWaitEvent)(lane->streams[to], lane->moving, 0) == CUDA_SUCCESS)
        lane->at = to;
}

/* Waits until the window has room. False if it gave up. */
static bool await_room(struct lane *lane)
{
    if (lane->in_flight < MARKS * MARK_WEIGHT)
        return true;
    UNSEEN_BY_CAPTURES;
    for (uint64_t start = now_ns(); lane->in_flight >= MARKS * MARK_WEIGHT;) {
        if (DRIVER(cuEventQuery)(lane->marks[lane->oldest]) != CUDA_ERROR_NOT_READY) {
            lane->in_flight -= lane->weights[lane->oldest];
            lane->oldest = (lane->oldest + 1) % MARKS;
            lane->marked--;
        } else if (lane->stalled || now_ns() - start > PATIENCE_NS) {
            lane->stalled = true;
            return false;
        } else {
            usleep(POLL_US);
        }
    }
    lane->stalled = false;
    return true;
}

static void fill_window(struct lane *lane, unsigned weight)
{
    if ((lane->unmarked += weight) < MARK_WEIGHT || lane->marked == MARKS)
        return;
    IN_CONTEXT_OF(lane);
    unsigned mark = (lane->oldest + lane->marked) % MARKS;
    if (record(&lane->marks[mark], lane->streams[lane->at]) != CUDA_SUCCESS)
        return;
    lane->in_flight += lane->weights[mark] = lane->unmarked;
    lane->marked++;
    lane->unmarked = 0;
}

static bool is_capturing(const struct lane *lane)
{
    int status = 0;
    return capturing_anywhere() && lane->at == HOME && lane->streams[HOME] != CU_STREAM_LEGACY &&
           DRIVER(cuStreamIsCapturing)(lane->streams[HOME], &status) == CUDA_SUCCESS && status;
}

static void report_stuck(const struct allowance *allowed)
{
    static bool noted;
    activity_pin();
    if (!noted && !within(assignment()->groups, allowed->widest)) {
        note("Held", "has work that cannot move, and runs it on the SMs that it started with. Restart the pod");
        noted = true;
    }
}

static bool is_bursting(struct lane *lane, unsigned kernels)
{
    if (kernels >= LONG_GRAPH_NODES)
        lane->streak = 0;
    else if (lane->streak <= BURST_KERNELS)
        lane->streak += kernels;
    return lane->streak > BURST_KERNELS;
}

static int choose(struct turn *turn, enum work work)
{
    struct lane *lane = turn->lane;
    bool has_room = await_room(lane), stuck = lane->foreign;

    pthread_mutex_lock(&borrowing_mutex);
    const struct allowance *allowed = allowance();
    unsigned kernels = turn->graph ? graph_nodes(turn->graph) : 1;
    groups for_good = is_bursting(lane, work == LAUNCHES ? kernels : 0) ? allowed->bursts : allowed->standing;
    groups wanted = has_room ? both(allowed->now, for_good) : allowed->own;
    int place = stuck ? HOME : place_for(wanted, for_good, allowed);
    if (turn->graph && !stuck) {
        turn->graph = graph_in(turn->graph, place, lane);
        stuck = !turn->graph;
        place = stuck ? HOME : place;
    }
    if (stuck || (place == HOME && !within(places[HOME].set, allowed->widest)))
        report_stuck(allowed);
    groups set = places[place].set;
    if (!stuck && !within(set, allowed->own))
        turn->weight = kernels * (within(set, allowed->bursts) ? 1 : IDLE_LOAN_WEIGHT);
    if (work == LAUNCHES)
        activity_borrow(stuck ? (groups){0} : without(set, allowed->own));
    __atomic_add_fetch(&places[place].users, 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&borrowing_mutex);
    return place;
}

CUstream lane_enter(struct turn *turn, CUstream stream, enum work work)
{
    struct lane *lane = turn->lane = lane_of(stream);
    CUgraphExec graph = turn->graph;
    if (!lane)
        return stream;
    pthread_mutex_lock(&lane->mutex);
    /* A stream joins a capture by waiting for one of its events, and graphs are captured at home. */
    if (work == FOLLOWS)
        work = capturing_anywhere() && lane->streams[HOME] != CU_STREAM_LEGACY ? AT_HOME : MARKS_ORDER;
    turn->weight = 0;
    if ((work == LAUNCHES || work == COPIES) && !is_capturing(lane)) {
        turn->place = choose(turn, work);
    } else {
        turn->place = work == AT_HOME ? HOME : lane->at;
        __atomic_add_fetch(&places[turn->place].users, 1, __ATOMIC_RELAXED);
    }
    move(lane, turn->place);
    if (!turn->graph || lane->at != turn->place)
        turn->graph = graph;
    stream = lane->at == HOME ? stream : lane->streams[lane->at];
    /* Other threads go on using a stream that one waits for. */
    if ((turn->waits = work == WAITS))
        pthread_mutex_unlock(&lane->mutex);
    return stream;
}

void lane_leave(struct turn *turn)
{
    if (turn->weight)
        fill_window(turn->lane, turn->weight);
    if (!turn->waits)
        pthread_mutex_unlock(&turn->lane->mutex);
    __atomic_sub_fetch(&places[turn->place].users, 1, __ATOMIC_RELEASE);
}

static void drop_stream(struct lane *lane, int place)
{
    if (!lane->streams[place])
        return;
    activity_forget(lane->streams[place]);
    DRIVER(cuStreamDestroy_v2)(lane->streams[place]);
    lane->streams[place] = NULL;
}

bool lanes_leave(int place)
{
    for (struct lane *lane = lanes; lane; lane = lane->next) {
        if (!lane->streams[place])
            continue;
        /* Only a call that is given this place can bring a lane here, and none is in progress. */
        if (__atomic_load_n(&lane->at, __ATOMIC_RELAXED) == place) {
            if (pthread_mutex_trylock(&lane->mutex) != 0)
                return false;
            move(lane, HOME);
            pthread_mutex_unlock(&lane->mutex);
        }
        if (lane->at == place || DRIVER(cuStreamQuery)(lane->streams[place]) == CUDA_ERROR_NOT_READY)
            return false;
        drop_stream(lane, place);
    }
    return true;
}

static void drop(struct lane *lane)
{
    for (int place = HOME + 1; place < MOST_PLACES; place++)
        drop_stream(lane, place);
    for (int i = 0; i < MARKS; i++)
        if (lane->marks[i])
            DRIVER(cuEventDestroy_v2)(lane->marks[i]);
    if (lane->moving)
        DRIVER(cuEventDestroy_v2)(lane->moving);
    free(lane);
}

void lanes_forget(CUcontext context, CUstream stream)
{
    if (!borrowing)
        return;
    pthread_mutex_lock(&borrowing_mutex);
    for (struct lane **link = &lanes, *lane; (lane = *link);) {
        if ((context && lane->context != context) || (stream && lane->streams[HOME] != stream)) {
            link = &lane->next;
        } else {
            *link = lane->next;
            drop(lane);
        }
    }
    if (!context && !stream) {
        graphs_forget();
        places_forget();
    }
    pthread_mutex_unlock(&borrowing_mutex);
}
