#include "cache/size.h"

#include "base/error.h"
#include "base/numeric.h"

#include <stdio.h>
#include <strings.h>

static const struct {
    const char *name;
    double bytes;
} units[] = {{"TiB", 0x1p40}, {"GiB", 0x1p30}, {"MiB", 0x1p20}, {"KiB", 0x1p10}, {"B", 1},
             {"TB", 1e12},    {"GB", 1e9},     {"MB", 1e6},     {"KB", 1e3}};

/* Far more than any device has, and little enough to count with. */
static const double MOST_BYTES = 0x1p56;

/* Digits, perhaps with a point among them. Returns where they end, or NULL if there are none. */
static const char *read_number(const char *text, double *number)
{
    double divisor = 0;
    int digits = 0;
    for (*number = 0; (*text >= '0' && *text <= '9') || (*text == '.' && divisor == 0); text++) {
        if (*text == '.') {
            divisor = 1;
            continue;
        }
        *number = 10 * *number + (*text - '0');
        divisor *= 10;
        digits++;
    }
    *number /= fmax(divisor, 1);
    return digits ? text + strspn(text, " ") : NULL;
}

moe_status moe_size_read(const char *text, moe_size *size, moe_error *error)
{
    *size = (moe_size){MOE_SIZE_AUTO, 0};
    if (text && strcasecmp(text, "auto") == 0)
        return MOE_OK;
    double number = 0;
    const char *unit = text ? read_number(text, &number) : NULL;
    if (unit && ((strcmp(unit, "%") == 0 && number <= 100) || (!*unit && number == 0))) {
        *size = (moe_size){MOE_SIZE_SHARE, number / 100};
        return MOE_OK;
    }
    for (size_t i = 0; unit && i < MOE_COUNT_OF(units); i++) {
        *size = (moe_size){MOE_SIZE_BYTES, number * units[i].bytes};
        if (strcasecmp(unit, units[i].name) == 0 && size->value <= MOST_BYTES)
            return MOE_OK;
    }
    return moe_fail(error, MOE_ERROR_ARGUMENT,
                    "the expert cache's size is \"%.64s\"; it must be GPU memory with a unit, such as 8GiB or 500MB, a "
                    "share of the experts up to 100%%, such as 25%%, or else 0 or auto",
                    text ? text : "");
}

moe_size_text moe_size_write(uint64_t bytes)
{
    size_t unit = 0;
    while (units[unit].bytes > 1 && (double)bytes < units[unit].bytes)
        unit++;
    moe_size_text result;
    (void)snprintf(result.text, sizeof result.text, "%.4g %s", (double)bytes / units[unit].bytes, units[unit].name);
    return result;
}
