/* Which groups a borrower may run on now. floorplan/loans.py writes the file and describes it.
 *
 * Nothing tells the process of a change. It looks before it queues work, so one that was stopped looks on waking.
 */
#include "borrowing.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_LENDERS 64
#define FILES_EVERY_NS 4000000
#define LENDERS_EVERY_NS 200000

static struct allowance allowed;
static struct lender {
    groups touched;
    int activity;
} lenders[MAX_LENDERS];
static unsigned lender_count;
static char text[MOST_TEXT];

static uint32_t crc32(const char *start, const char *end)
{
    uint32_t crc = ~0u;
    for (; start < end; start++) {
        crc ^= (unsigned char)*start;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

static bool read_mine(const char *name)
{
    return read_fields(open_beside(name, O_RDONLY), text) && field_is(text, "version", "1") &&
           field_is(text, "owner", assignment()->owner);
}

/* The node rewrites the assignment to resize or move the tenant. One that cannot be read changes nothing. */
static void read_own(void)
{
    const struct assignment *mine = assignment();
    groups own;
    if (read_mine("assignment") && field_groups(text, "groups", mine->split_groups, &own) > 0 &&
        group_count(own) >= group_count(mine->groups))
        allowed.own = own;
}

static bool read_loans(groups *loans)
{
    unsigned split_groups = assignment()->split_groups;
    uint64_t check, count;
    if (!read_mine("loans") || field_numbers(text, "check", &check, 1) != 1 ||
        check != crc32(text, field(text, "check") - strlen("check=")) ||
        field_groups(text, "groups", split_groups, loans) < 0 || field_numbers(text, "lenders", &count, 1) != 1 ||
        count > MAX_LENDERS)
        return false;
    for (; lender_count < count; lender_count++) {
        char name[32];
        snprintf(name, sizeof name, "lender%u", lender_count);
        if (field_groups(text, name, split_groups, &lenders[lender_count].touched) < 0)
            return false;
        lenders[lender_count].activity = open_beside(strcat(name, ".activity"), O_RDONLY);
    }
    return true;
}

static void read_files(void)
{
    groups loans, bursts;
    while (lender_count)
        if (lenders[--lender_count].activity >= 0)
            close(lenders[lender_count].activity);
    read_own();
    if (!read_loans(&loans))
        loans = (groups){0};
    if (field_groups(text, "bursts", assignment()->split_groups, &bursts) < 0)
        bursts = (groups){0};
    bursts = without(loans, without(loans, bursts));
    allowed.widest = both(allowed.own, loans);
    for (unsigned i = 0; i < lender_count; i++)
        loans = without(loans, lenders[i].touched);
    allowed.standing = both(allowed.own, loans);
    allowed.bursts = both(allowed.standing, bursts);
}

const struct allowance *allowance(void)
{
    static uint64_t files_read, lenders_read;
    uint64_t now = now_ns();
    if (!files_read)
        allowed.own = assignment()->groups;
    if (!files_read || now - files_read > FILES_EVERY_NS) {
        read_files();
        files_read = now;
    } else if (now - lenders_read <= LENDERS_EVERY_NS) {
        return &allowed;
    }
    allowed.now = allowed.widest;
    for (unsigned i = 0; i < lender_count; i++)
        if (!is_idle(lenders[i].activity, now))
            allowed.now = without(allowed.now, lenders[i].touched);
    allowed.now = both(allowed.now, allowed.own);
    lenders_read = now;
    return &allowed;
}
