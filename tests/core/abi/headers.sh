#!/usr/bin/env bash
# Today's headers keep every release's declarations, and the check notices when they do not.
# shellcheck source=tests/core/abi/common.sh
source "$(dirname "$0")/common.sh"

# Checking today's declarations too holds new ones to the rules for padding and values.
keeps_all() {
    local release
    for release in $(releases); do
        keeps "$here/releases/$release.api" || return 1
    done
    declarations >today.api && keeps today.api
}

# edit HEADER SED_SCRIPT: today's headers with one change.
edit() {
    gather_headers
    sed -E "$2" "include/moe/$1" >edited
    ! cmp -s edited "include/moe/$1" || fail "$2 changes nothing in $1"
    mv edited "include/moe/$1"
}

allowed() {
    edit "$@"
    keeps_all || fail "this change to $1 should pass: $2"
}

# refused WORDS HEADER SED_SCRIPT
refused() {
    edit "${@:2}"
    ! keeps_all 2>complaints || fail "this change to $2 went unnoticed: $3"
    grep -qE "error: .*$1" complaints || fail "no error says \"$1\":" "$(cat complaints)"
}

gather_headers
keeps_all || fail "The headers break a release, or a rule of docs/api.md."

allowed moe.h 's/^} moe_run_args;/void *later; &/'
allowed ops.h 's/^MOE_END_DECLS/MOE_API void moe_later(void); &/'
allowed base.h 's/MOE_OK = 0,/& MOE_ERROR_LATER = 99,/'
allowed matrix.h 's/uint32_t reserved\[/uint32_t later; &-1 + /'

refused 'moe_run_args.output has moved' moe.h 's/^    void \*output; /void *inserted; &/'
refused 'no member named .*top_k' config.h 's/uint32_t top_k;/uint32_t renamed;/'
refused 'moe_matrix.global_scale has another type' matrix.h 's/float global_scale;/int32_t global_scale;/'
refused 'moe_plugin.release has another type' plugin.h 's/\(\*release\)\(void \*op/&, int more/'
refused 'moe_array has another size' matrix.h 's/^} moe_array;/void *later; &/'
refused 'moe_error has another alignment' base.h 's/char message/_Alignas(8) &/'
refused 'moe_route_config has shrunk' plugin.h '/const moe_router \*router;/,/reserved;/d'
refused 'padding' moe.h 's/^} moe_weights;/char later; &/'
refused 'MOE_LAYER_BIAS has another value' config.h 's/MOE_LAYER_BIAS = 1 << 0/MOE_LAYER_BIAS = 1 << 30/'
refused 'MOE_NCCL_ALL_TO_ALL' nccl.h 's/MOE_NCCL_ALL_TO_ALL = /MOE_NCCL_RENAMED = /'
refused 'duplicate case value' base.h 's/MOE_OK = 0,/& MOE_ERROR_LATER = 1,/'
refused 'MOE_MAX_TOP_K.* redefined' config.h 's/MOE_MAX_TOP_K 64/MOE_MAX_TOP_K 128/'
refused 'MOE_WHOLE is gone' matrix.h '/^#define MOE_WHOLE/d'
refused 'moe_plan_free' moe.h '/ moe_plan_free\(/d'
refused 'conflicting types for .moe_dtype_bits' matrix.h 's/uint32_t moe_dtype_bits/uint64_t moe_dtype_bits/'
