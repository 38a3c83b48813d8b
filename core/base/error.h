/* Error messages. Each is one line of valid UTF-8, whatever went into it: control characters and stray bytes become
 * \xNN, so a name from a file cannot steer a terminal. Every `error` may be NULL, and its own message may be among the
 * arguments, which is how a caller adds context: moe_fail(error, status, "%s: %s", path, moe_message(error)). */
#ifndef MOE_BASE_ERROR_H
#define MOE_BASE_ERROR_H

#include "base/try.h"
#include "moe/base.h"

#include <stdarg.h>

#define MOE_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Replaces the message. */
void moe_set_message(moe_error *error, const char *format, ...) MOE_PRINTF(2);
void moe_set_message_list(moe_error *error, const char *format, va_list arguments)
    __attribute__((format(printf, 2, 0)));

/* Adds to the end of the message. */
void moe_append(moe_error *error, const char *format, ...) MOE_PRINTF(2);

/* moe_fail(error, status, format, ...) writes the message and gives `status`. It is a macro because static analysis
 * does not follow variadic calls, and would take every failure for a possible success. */
#define moe_fail(error, status, ...) (moe_set_message(error, __VA_ARGS__), (moe_status)(status))

/* Whether a text is well-formed UTF-8, with no C1 control character. */
int moe_is_utf8(const char *text);

static inline const char *moe_message(const moe_error *error)
{
    return error ? error->message : "";
}

static inline moe_status moe_out_of_memory(moe_error *error, const char *what)
{
    return moe_fail(error, MOE_ERROR_MEMORY, "out of host memory for %s", what);
}

#endif
