/* The green contexts of a borrower: one for each set of SMs on which it has lately been allowed. */
#include "borrowing.h"

/* After the driver has refused a context, as it does when memory is short. */
#define RETRY_NS 1000000000
#define NOWHERE (-1)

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

/* A place that today's loans can still ask for gives way only to one without which the work would lose SMs that
 * it has for good. Otherwise lenders that come and go would have contexts made all the time. */
static int room(groups wanted, groups for_good, const struct allowance *allowed)
{
    bool vital = within(wanted, for_good);
    int oldest = NOWHERE;
    for (int i = HOME + 1; i < MOST_PLACES; i++) {
        if (!places[i].green)
            return i;
        bool current = within(allowed->standing, places[i].set) && within(places[i].set, allowed->widest);
        if ((vital || !current) && (oldest == NOWHERE || places[i].used < places[oldest].used))
            oldest = i;
    }
    return oldest != NOWHERE && !capturing_anywhere() && retire(oldest) ? oldest : NOWHERE;
}

static int make(groups wanted, groups for_good, const struct allowance *allowed)
{
    static uint64_t retry_at;
    if (now_ns() < retry_at)
        return NOWHERE;
    UNSEEN_BY_CAPTURES;
    int place = room(wanted, for_good, allowed);
    struct place made = {.set = wanted};
    if (place == NOWHERE)
        return NOWHERE;
    if (green_on(wanted, &made.green, &made.context) != CUDA_SUCCESS) {
        retry_at = now_ns() + RETRY_NS;
        return NOWHERE;
    }
    places[place] = made;
    return place;
}

static int largest_between(groups least, groups most)
{
    int best = NOWHERE;
    for (int i = HOME; i < MOST_PLACES; i++)
        if ((i == HOME || places[i].green) && within(least, places[i].set) && within(places[i].set, most) &&
            (best == NOWHERE || group_count(places[i].set) > group_count(places[best].set)))
            best = i;
    return best;
}

static int find_or_make(groups least, groups most, groups for_good, const struct allowance *allowed)
{
    int place = largest_between(least, most);
    return place != NOWHERE ? place : make(least, for_good, allowed);
}

int place_for(groups wanted, groups for_good, const struct allowance *allowed)
{
    static uint64_t turn;
    static int last;
    places[HOME].set = assignment()->groups;
    if (!same(places[last].set, wanted)) {
        int place = find_or_make(wanted, wanted, for_good, allowed);
        if (place == NOWHERE && !within(wanted, for_good))
            place = find_or_make(for_good, wanted, for_good, allowed);
        if (place == NOWHERE)
            place = largest_between((groups){0}, wanted);
        last = place == NOWHERE ? HOME : place;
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
