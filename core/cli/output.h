/* What the command prints: text that is safe for a terminal, JSON, and progress. */
#ifndef MOE_CLI_OUTPUT_H
#define MOE_CLI_OUTPUT_H

#include "verify/basics.h"

#include <json.h>
#include <stdio.h>

void output_start(bool json);

/* On a clock that never goes back. */
double seconds_now(void);

/* Prints a line for people, unless the output is JSON. Control characters and bytes that are not UTF-8 are written as
 * \xNN, wherever they came from. */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
void say_blank(void);

/* The same on standard error, always. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

typedef struct short_text {
    char text[32];
} short_text;

/* Such as "1.5 GiB". */
short_text bytes_text(uint64_t bytes);

static inline const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

/* Each adds a member to an object. NULL text and numbers that are not finite become null. */
void put_text(json_object *object, const char *key, const char *text);
void put_count(json_object *object, const char *key, uint64_t count);
void put_real(json_object *object, const char *key, double real);
void put_flag(json_object *object, const char *key, bool flag);
void put_indices(json_object *object, const char *key, const uint32_t *indices, uint32_t count);
json_object *put_list(json_object *object, const char *key);
json_object *append_object(json_object *list);

/* One line on standard error that rewrites itself: only on a terminal, and only once the command has been silent for
 * a moment. Printing anything else erases it. */
void progress(const char *label, uint64_t done, uint64_t total);
void progress_erase(void);

/* Options that show the progress of moe_layer_prepare. */
moe_prepare_options progress_options(const char *label);

#endif
