/* The green contexts of a borrower: one for each set of SMs on which it has lately been allowed. */
#include "borrowing.h"

/* After the driver has refused a context, as it does when memory is short. */
#define RETRY_NS 1000000000

pthread_mutex_t borrowing_mutex = PTHREAD_MUTEX_INITIALIZER;
struct place places[MOST_PLACES];

static bool retire(int place)
{
    if (__atomic_load_n(&places[place].users, __ATOMIC_ACQUIRE) || !lanes_leave(place))
        return false;
    DRIVER(cuCtxSynchronize_v2)(places[place].context);
    graphs_leave(place);
    DRIVER(cuGreenCtxDestroy)(places[place].green);
    places[place] = (struct place){0};
    return true;
}

/* A place that today's loans can still ask for gives way only to one without which the process would lose SMs that
 * it or its bursts have for good. Otherwise lenders that come and go would have contexts made all the time. */
static int room(groups wanted, const struct allowance *allowed)
{
    bool vital = within(wanted, allowed->standing) || same(wanted, both(allowed->standing, allowed->bursts));
    int oldest = HOME;
    for (int i = HOME + 1; i < MOST_PLACES; i++) {
        if (!places[i].green)
            return i;
        bool current = within(allowed->standing, places[i].set) && within(places[i].set, allowed->widest);
        if ((vital || !current) && (oldest == HOME || places[i].used < places[oldest].used))
            oldest = i;
    }
    return oldest != HOME && !capturing_anywhere() && retire(oldest) ? oldest : HOME;
}

static int make(groups wanted, const struct allowance *allowed)
{
    static uint64_t retry_at;
    if (now_ns() < retry_at)
        return HOME;
    UNSEEN_BY_CAPTURES;
    int place = room(wanted, allowed);
    struct place made = {.set = wanted};
    if (place == HOME)
        return HOME;
    if (green_on(wanted, &made.green, &made.context) != CUDA_SUCCESS) {
        retry_at = now_ns() + RETRY_NS;
        return HOME;
    }
    places[place] = made;
    return place;
}

static int largest_within(groups wanted)
{
    int best = -1;
    for (int i = HOME; i < MOST_PLACES; i++)
        if ((i == HOME || places[i].green) && within(places[i].set, wanted) &&
            (best < 0 || group_count(places[i].set) > group_count(places[best].set)))
            best = i;
    return best;
}

int place_for(groups wanted, const struct allowance *allowed)
{
    static uint64_t turn;
    static int last;
    places[HOME].set = assignment()->groups;
    if (!same(places[last].set, wanted)) {
        int best = largest_within(wanted), made = HOME;
        if (best < 0 || !same(places[best].set, wanted))
            made = make(wanted, allowed);
        if (made == HOME && !within(wanted, allowed->standing) &&
            (best < 0 || !within(allowed->standing, places[best].set)))
            made = make(allowed->standing, allowed);
        last = made != HOME || best < 0 ? made : best;
    }
    places[last].used = ++turn;
    return last;
}

void places_forget(void)
{
    for (int i = HOME + 1; i < MOST_PLACES; i++) {
        if (places[i].green)
            DRIVER(cuGreenCtxDestroy)(places[i].green);
        places[i] = (struct place){0};
    }
}
