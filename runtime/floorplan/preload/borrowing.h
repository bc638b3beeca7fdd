/* What the parts that move a borrower's work share. A tenant with no `max_sms` reaches none of them.
 *
 * A green context cannot change its SMs. So each set of SMs on which the process may run is a place with a green
 * context of its own, and each stream of the program is a lane with a stream in each place. The program sees only
 * home: the SMs that it started with, and its own streams and graphs there.
 */
#pragma once

#include "floorplan.h"

#include <pthread.h>

/* Home, and every choice among three lenders with one to spare. Each takes GPU memory and a copy of each graph. */
#define MOST_PLACES 10
#define HOME 0

/* Guards all the tables below. Take a lane's own mutex first. */
extern pthread_mutex_t borrowing_mutex;

/* Wrappers whose originals are called here. */
EXPORT CUresult cuCtxPushCurrent_v2(CUcontext context);
EXPORT CUresult cuCtxSynchronize_v2(CUcontext context);
EXPORT CUresult cuStreamDestroy_v2(CUstream stream);

/* loans.c */

struct allowance {
    groups own;
    groups standing; /* also what nobody holds, and what is always lent */
    groups widest;   /* also what idle neighbours would lend */
    groups now;      /* the part of that whose lenders are idle */
    groups bursts;   /* `standing`, and what a burst may use though its lenders are busy */
};

const struct allowance *allowance(void);

/* places.c */

struct place {
    groups set;
    CUgreenCtx green;
    CUcontext context;
    uint64_t used;
    unsigned users; /* calls in progress that were given it */
};

extern struct place places[MOST_PLACES];

/* The place for `wanted`, which is made if there is room. Failing that, one within it that has all of `for_good`:
 * what the work may use however busy the lenders are. Failing that too, the largest within it, or home. */
int place_for(groups wanted, groups for_good, const struct allowance *allowed);
void places_forget(void);

/* lanes.c */

/* Brings every lane home from a place and destroys its streams there. False if some are still at work. */
bool lanes_leave(int place);

/* graphs.c */

/* What launches the graph in a place. NULL if it runs only at home. */
CUgraphExec graph_in(CUgraphExec graph, int place, const struct lane *lane);
unsigned graph_nodes(CUgraphExec graph);
void graphs_leave(int place);
void graphs_forget(void);

/* The driver refuses many calls while any thread captures a graph, and spoils that capture. Ours touch none. */
static inline void swap_capture_mode(int *mode)
{
    DRIVER(cuThreadExchangeStreamCaptureMode)(mode);
}

#define UNSEEN_BY_CAPTURES                                                                             \
    int capture_mode_ __attribute__((cleanup(swap_capture_mode))) = CU_STREAM_CAPTURE_MODE_RELAXED; \
    swap_capture_mode(&capture_mode_)
