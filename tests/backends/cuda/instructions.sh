#!/bin/sh
# Usage: instructions.sh CUOBJDUMP CUDA_MARLIN_OBJECT CUDA_FP8_OBJECT
#
# The GEMMs for GPUs other than Hopper have the instructions that they are built for. One instance stands for each.
cuobjdump=$1
PATH=${cuobjdump%/*}:$PATH
status=0

# expect OBJECT ARCH KERNEL INSTRUCTION...
expect() {
    kernel=$("$cuobjdump" -res-usage -arch "$2" "$1" | sed -n "s/^ Function \(.*$3.*\):\$/\1/p" | head -n 1)
    code=$("$cuobjdump" -sass -arch "$2" -fun "${kernel:-none}" "$1" 2>/dev/null)
    what="$3 for $2"
    # See MOE_BULK_SPACE.
    if "$cuobjdump" -symbols -arch "$2" "$1" | grep -m 1 __cuda_syscall; then status=1; fi
    shift 3
    for instruction; do
        count=$(printf '%s\n' "$code" | grep -c " $instruction")
        echo "$what: $count of $instruction"
        [ "$count" -gt 0 ] || status=1
    done
}

# A bulk copy, and both halves of programmatic dependent launch.
blackwell="UBLKCP ACQBULK PREEXIT"
# shellcheck disable=SC2086
{
    for arch in sm_100 sm_120; do
        expect "$2" $arch wna16_decode HMMA $blackwell
        expect "$2" $arch wna16_prefill HMMA $blackwell
    done
    expect "$3" sm_89 gemm_w8a8 QMMA.16832.F32.E4M3.E4M3
    expect "$3" sm_120 gemm_w8a8 QMMA.16832.F32.E4M3.E4M3 $blackwell
    # Here ptxas widens the operands of an FP8 mma.sync, as it does on Hopper.
    expect "$3" sm_100 gemm_w8a8 F2FP.F16.E4M3 HMMA $blackwell
}
exit $status
