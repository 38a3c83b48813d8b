#include "input.h"

#include "base/numeric.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

input input_split(const uint8_t *data, size_t bytes)
{
    input parts = {0};
    const char *const end = (const char *)data + bytes;
    for (const char *rest = (const char *)data; rest < end && parts.count < MOE_COUNT_OF(parts.sections);) {
        section *part = &parts.sections[parts.count];
        const char *line_end = memchr(rest, '\n', MOE_MIN((size_t)(end - rest), sizeof part->name));
        if (!line_end)
            break;
        memcpy(part->name, rest, (size_t)(line_end - rest));
        part->text = line_end + 1;
        const char *feed = memchr(part->text, '\f', (size_t)(end - part->text));
        part->bytes = (size_t)((feed ? feed : end) - part->text);
        rest = feed ? feed + 1 : end;
        parts.count++;
    }
    return parts;
}

void unmet(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
    abort();
}
