/* Formats, beyond what moe/matrix.h offers. */
#ifndef MOE_QUANT_FORMAT_H
#define MOE_QUANT_FORMAT_H

#include "moe/matrix.h"

/* Checks the rules of moe/matrix.h for a matrix of `cols` columns. The message starts with `name`. */
moe_status moe_format_check(const moe_format *format, uint32_t cols, const char *name, moe_error *error);

/* The one spelling of a format for `cols` columns: a block that spans them is MOE_WHOLE and needs no group map. */
moe_format moe_format_settle(moe_format format, uint32_t cols);

/* The name of the first field in which two formats of a rows x cols matrix differ; NULL if they mean the same. */
const char *moe_format_difference(const moe_format *a, const moe_format *b, uint32_t rows, uint32_t cols);

/* Room for any result of moe_format_describe. */
#define MOE_FORMAT_TEXT_BYTES 160

#endif
