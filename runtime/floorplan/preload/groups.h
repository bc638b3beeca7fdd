/* A set of the groups into which the driver splits a GPU. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MAX_GROUPS 256
#define GROUP_WORDS (MAX_GROUPS / 64)

typedef struct {
    uint64_t bits[GROUP_WORDS];
} groups;

static inline bool has_group(groups set, unsigned group)
{
    return set.bits[group / 64] >> group % 64 & 1;
}

static inline void add_group(groups *set, unsigned group)
{
    set->bits[group / 64] |= (uint64_t)1 << group % 64;
}

static inline groups both(groups set, groups other)
{
    for (int i = 0; i < GROUP_WORDS; i++)
        set.bits[i] |= other.bits[i];
    return set;
}

static inline groups without(groups set, groups other)
{
    for (int i = 0; i < GROUP_WORDS; i++)
        set.bits[i] &= ~other.bits[i];
    return set;
}

static inline bool within(groups set, groups other)
{
    uint64_t outside = 0;
    for (int i = 0; i < GROUP_WORDS; i++)
        outside |= set.bits[i] & ~other.bits[i];
    return !outside;
}

static inline bool same(groups set, groups other)
{
    return within(set, other) && within(other, set);
}

static inline unsigned group_count(groups set)
{
    unsigned count = 0;
    for (int i = 0; i < GROUP_WORDS; i++)
        count += (unsigned)__builtin_popcountll(set.bits[i]);
    return count;
}
