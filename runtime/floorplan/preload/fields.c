/* Reads the `key=value` files of a slot. */
#include "floorplan.h"

#include <string.h>
#include <unistd.h>

bool read_fields(int file, char text[MOST_TEXT])
{
    ssize_t length = file < 0 ? -1 : read(file, text, MOST_TEXT - 1);
    text[length < 0 ? 0 : length] = '\0';
    if (file >= 0)
        close(file);
    return length >= 0;
}

const char *field(const char *text, const char *key)
{
    size_t length = strlen(key);
    for (const char *line = text, *end; (end = strchr(line, '\n')); line = end + 1)
        if (strncmp(line, key, length) == 0 && line[length] == '=')
            return line + length + 1;
    return NULL;
}

bool field_is(const char *text, const char *key, const char *expected)
{
    const char *value = field(text, key);
    return value && strcspn(value, "\n") == strlen(expected) && strncmp(value, expected, strlen(expected)) == 0;
}

int field_numbers(const char *text, const char *key, uint64_t *values, int most)
{
    int count = 0;
    const char *at = field(text, key);
    for (; at && *at != '\n'; count++) {
        size_t digits = strspn(at, "0123456789");
        if (count == most || digits == 0 || digits > 18)
            return -1;
        for (values[count] = 0; digits--; at++)
            values[count] = values[count] * 10 + (uint64_t)(*at - '0');
        at += *at == ',';
    }
    return at ? count : -1;
}

int field_groups(const char *text, const char *key, unsigned split_groups, groups *found)
{
    uint64_t values[MAX_GROUPS];
    int count = field_numbers(text, key, values, MAX_GROUPS);
    *found = (groups){0};
    for (int i = 0; i < count; i++) {
        if (values[i] >= split_groups || has_group(*found, values[i]))
            return -1;
        add_group(found, values[i]);
    }
    return count;
}
