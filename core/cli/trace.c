#include "trace.h"

#include "verify/basics.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct reader {
    trace *read;
    size_t count;
    size_t room;
} reader;

static void add_id(reader *self, uint32_t id)
{
    if (self->count == self->room) {
        self->room = MOE_MAX(2 * self->room, 1024);
        int32_t *grown = allocate(self->room, sizeof *grown);
        if (self->count)
            memcpy(grown, self->read->ids, self->count * sizeof *grown);
        free(self->read->ids);
        self->read->ids = grown;
    }
    self->read->ids[self->count++] = (int32_t)id;
    self->read->experts = MOE_MAX(self->read->experts, id + 1);
}

/* Returns NULL, or the rule that the line breaks. */
static const char *read_line(reader *self, char *line)
{
    trace *read = self->read;
    uint32_t layers = 0;
    char *rest = NULL;
    for (char *word = strtok_r(line, " \t\r\n", &rest); word; word = strtok_r(NULL, " \t\r\n", &rest), layers++) {
        uint32_t ids = 0;
        do {
            const unsigned long id = isdigit((unsigned char)*word) ? strtoul(word, &word, 10) : MOE_MAX_EXPERTS;
            if (id >= MOE_MAX_EXPERTS || (*word && *word != ','))
                return "a word must be ids from 0 to 4095, with commas between them, such as 3,17";
            add_id(self, (uint32_t)id);
            ids++;
        } while (*word++);
        if (read->top_k && ids != read->top_k)
            return "every word must have as many ids as the first";
        read->top_k = ids;
    }
    if (!layers)
        return NULL;
    if (read->layers && layers != read->layers)
        return "every line must have as many words as the first, one for each layer";
    read->layers = layers;
    read->tokens++;
    return NULL;
}

moe_status trace_read(const char *path, trace *read, moe_error *error)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    *read = (trace){0};
    FILE *file = fopen(path, "re");
    if (!file)
        return report(error, MOE_ERROR_IO, "%s: %s", path, strerror(errno));
    reader self = {.read = read};
    char *line = NULL;
    const char *broken = NULL;
    size_t number = 0;
    for (size_t room = 0; !broken && getline(&line, &room, file) >= 0; number++)
        broken = read_line(&self, line + (!number && strncmp(line, byte_order_mark, 3) == 0 ? 3 : 0));
    const int cause = ferror(file) ? errno : 0;
    free(line);
    (void)fclose(file);
    if (cause)
        return report(error, MOE_ERROR_IO, "%s: %s", path, strerror(cause));
    if (broken)
        return report(error, MOE_ERROR_FORMAT, "%s, line %zu: %s", path, number, broken);
    return read->tokens ? MOE_OK : report(error, MOE_ERROR_FORMAT, "%s: the trace has no token", path);
}
