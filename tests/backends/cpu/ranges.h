/* Checks of numbers at the ends of their range. */
#ifndef MOE_TESTS_CPU_RANGES_H
#define MOE_TESTS_CPU_RANGES_H

#include "checks.h"

moe_status sums_do_not_overflow(moe_device *device, moe_error *error);
moe_status nans_are_not_hidden(moe_device *device, moe_error *error);
moe_status outliers_cost_no_precision(moe_device *device, moe_error *error);
moe_status outliers_meet_their_weights(moe_device *device, moe_error *error);
moe_status tiny_inputs_keep_their_precision(moe_device *device, moe_error *error);
moe_status no_subnormal_is_computed(moe_device *device, moe_error *error);

#endif
