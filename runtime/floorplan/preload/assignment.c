/* Reads the slot's assignment file. floorplan/assignment.py writes it and describes the format. */
#include "floorplan.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sysexits.h>
#include <unistd.h>

bool borrowing;

static struct assignment loaded, shown;
static bool strangers_slot; /* what this process says would be blamed on another pod */

static const char *slot(void)
{
    const char *folder = getenv("FLOORPLAN_SLOT");
    return folder && *folder ? folder : "/run/floorplan/slot";
}

int open_beside(const char *name, int flags)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", slot(), name);
    return open(path, flags | O_CLOEXEC);
}

void note(const char *reason, const char *sentence)
{
    int file = strangers_slot ? -1 : open_beside("../notes", O_WRONLY | O_APPEND);
    if (file >= 0) {
        dprintf(file, "%s the process `%s` %s.\n", reason, program_invocation_short_name, sentence);
        close(file);
    }
}

void stop(const char *format, ...)
{
    char sentence[1024] = "was stopped: ", *message = strchr(sentence, '\0');
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof sentence - strlen(sentence), format, arguments);
    va_end(arguments);
    note("Refused", sentence);
    dprintf(STDERR_FILENO, "floorplan: %s. Stopping, since this process may not use the GPU unconfined.\n", message);
    _exit(EX_CONFIG);
}

static int open_in_slot(const char *name)
{
    int file = open_beside(name, O_RDONLY);
    if (file < 0)
        stop("this process has no assignment: %s/%s: %s", slot(), name, strerror(errno));
    return file;
}

static _Noreturn void damaged(const char *key)
{
    stop("%s/assignment is damaged: it has no valid `%s`", slot(), key);
}

static const char *required(const char *text, const char *key)
{
    const char *value = field(text, key);
    if (!value)
        damaged(key);
    return value;
}

static uint64_t number(const char *text, const char *key)
{
    uint64_t value;
    if (field_numbers(text, key, &value, 1) != 1)
        damaged(key);
    return value;
}

static void read_borrowing(const char *text)
{
    uint64_t least = number(text, "least_sms"), most = number(text, "max_sms");
    unsigned each = loaded.sm_count / group_count(loaded.groups);
    if (least == 0 || least > loaded.sm_count || each == 0 || least % each)
        damaged("least_sms");
    if (most < least || most > 2 * MAX_GROUPS)
        damaged("max_sms");
    /* A resize adds groups at the end of the list, and only those can be taken away again. */
    uint64_t listed[MAX_GROUPS];
    field_numbers(text, "groups", listed, MAX_GROUPS);
    loaded.groups = (groups){0};
    for (unsigned i = 0; i < least / each; i++)
        add_group(&loaded.groups, listed[i]);
    loaded.sm_count = (unsigned)least;
    loaded.max_sms = (unsigned)most;
    loaded.low_priority = field_is(text, "priority", "Low");
    steering = borrowing = true;
}

static void read_partition(const char *text)
{
    uint64_t sms[2 * MAX_GROUPS];
    int sm_count = field_numbers(text, "sms", sms, 2 * MAX_GROUPS);
    if (sm_count <= 0)
        damaged("sms");
    loaded.sm_count = (unsigned)sm_count;
    if (field_is(text, "split", "whole")) {
        loaded.split = SPLIT_WHOLE;
        return;
    }
    if (!field_is(text, "split", "aligned") && !field_is(text, "split", "fine"))
        damaged("split");
    loaded.split = field_is(text, "split", "aligned") ? SPLIT_ALIGNED : SPLIT_FINE;
    if (number(text, "split_groups") > MAX_GROUPS)
        damaged("split_groups");
    loaded.split_groups = (unsigned)number(text, "split_groups");
    if (field_groups(text, "groups", loaded.split_groups, &loaded.groups) <= 0)
        damaged("groups");
    if (field(text, "max_sms"))
        read_borrowing(text);
}

static void read_text(int file, char *text)
{
    if (!read_fields(file, text))
        stop("cannot read %s/assignment: %s", slot(), strerror(errno));
    if (number(text, "version") != 1)
        stop("%s/assignment has format version %llu, which this library does not know", slot(),
             (unsigned long long)number(text, "version"));
}

/* The memory file is never closed: that would drop the process's locks on it, whichever descriptor took them. */
static void read_gpu_and_memory(const char *text, struct assignment *into)
{
    const char *uuid = required(text, "gpu_uuid");
    snprintf(into->gpu_uuid, sizeof into->gpu_uuid, "%.*s", (int)strcspn(uuid, "\n"), uuid);
    into->memory_bytes = number(text, "memory_bytes");
    if (into->memory_bytes == 0)
        damaged("memory_bytes");
    into->memory_file = open_in_slot("memory");
}

static void load(void)
{
    static char text[MOST_TEXT];

    /* Lock before reading, and never unlock: from here on the node will not give these SMs away. */
    int lock = open_in_slot("lock");
    while (flock(lock, LOCK_SH) != 0)
        if (errno != EINTR)
            stop("cannot lock %s/lock: %s", slot(), strerror(errno));
    read_text(open_in_slot("assignment"), text);

    const char *owner = getenv("FLOORPLAN_POD_UID");
    if (!owner || !*owner)
        stop("FLOORPLAN_POD_UID is not set, so %s/assignment may be another pod's; pass the variable on to "
             "child processes", slot());
    required(text, "owner");
    strangers_slot = !field_is(text, "owner", owner);
    if (strangers_slot)
        stop("%s/assignment belongs to another pod than %s", slot(), owner);

    loaded.owner = strdup(owner);
    read_partition(text);
    read_gpu_and_memory(text, &loaded);
    follow_hold_file(open_beside("hold", O_RDONLY));
}

const struct assignment *assignment(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return &loaded;
}

static void look(void)
{
    static char text[MOST_TEXT];
    int file = open_beside("assignment", O_RDONLY);
    if (file >= 0) {
        read_text(file, text);
        read_gpu_and_memory(text, &shown);
        shown.max_sms = field(text, "max_sms") ? (unsigned)number(text, "max_sms") : 0;
    }
}

const struct assignment *assignment_to_show(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look);
    return shown.memory_bytes ? &shown : NULL;
}
