#!/usr/bin/env bash
# Usage: rates.sh build/tests/backends/fp4/fp4_once [GLOB]
#
# Prints the time and the rate of the three kernels of cutlass_fp4 that only move bytes, as the median of three runs.
# Nsight Compute times each launch alone, with the cache emptied.
set -euo pipefail

ncu --clock-control none --metrics gpu__time_duration.sum --print-units base --csv \
    --kernel-name 'regex:gather|activate|combine' "$@" | awk -F '"' '
    function median(a, b, c) { return a > b ? (b > c ? b : (a > c ? c : a)) : (a > c ? a : (b > c ? c : b)) }
    /^layer / { layers[num_layers++] = $0 }
    /gpu__time_duration/ { gsub(",", "", $(NF - 1)); times[num_times++] = $(NF - 1) + 0 }
    END {
        printf "%-40s %20s %20s %20s\n", "layer", "gather", "activate", "sum"
        for (i = 0; i < num_layers; i++) {
            split(layers[i], field, " ")
            printf "%-40s", field[2]
            for (k = 0; k < 3; k++) {
                nanoseconds = median(times[9 * i + k], times[9 * i + 3 + k], times[9 * i + 6 + k])
                printf " %7.1f us %4.2f TB/s", nanoseconds / 1000, field[3 + k] / nanoseconds / 1000
            }
            printf "\n"
        }
    }'
