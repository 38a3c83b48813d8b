#!/bin/sh
# Usage: machine_code.sh CUOBJDUMP ARCH OBJECT...
#
# What ptxas has made of the kernels for a few tokens, on Hopper or a Blackwell. None may spill, and on Hopper those of
# common/cuda/gemv.h must keep to gemv_registers. A copy's descriptor is a pair of uniform registers, so it must start at
# an even one: see copy_16_once. The kernels for block types hold more, and may keep 8 words on the stack, or 12 on
# Blackwell: looping to avoid that is slower.
cuobjdump=$1
arch=$2
shift 2
PATH=${cuobjdump%/*}:$PATH
for object; do
    "$cuobjdump" -res-usage -sass -arch "$arch" "$object" | awk -v object="$object" -v arch="$arch" '
        function fault() { faults++; print kernel ":" $0 }
        function room() { return kernel ~ /block_gemv_sm80|gemv_q4_k/ ? (arch == "sm_90a" ? 32 : 48) : 0 }
        $1 == "Function" { kernel = $NF }
        kernel !~ /gemv/ { next }
        $1 ~ /^REG:/ {
            kernels++
            limited = arch == "sm_90a" && kernel ~ /grouped_gemv/ && kernel !~ /w4a4/
            if ((limited && substr($1, 5) + 0 > 56) || substr($2, 7) + 0 > room()) fault()
        }
        /LDGSTS.*desc\[UR/ { copies++; if (/desc\[UR[0-9]*[13579]\]/) fault() }
        END {
            print object ": " kernels + 0 " kernels, " copies + 0 " copies, " faults + 0 " faults"
            exit !kernels || !copies || faults
        }' || exit
done
