#!/bin/sh
# Usage: machine_code.sh CUOBJDUMP PLUGIN...
#
# What ptxas has made of the kernels for a few tokens on Hopper. None may spill, and those for experts must keep to
# gemv_registers. A copy's descriptor is a pair of uniform registers, so it must start at an even one: see copy_16_once.
# The kernels for block types hold more, and may keep eight words on the stack: looping to avoid that is slower.
cuobjdump=$1
shift
for plugin; do
    PATH=${cuobjdump%/*}:$PATH "$cuobjdump" -res-usage -sass -arch sm_90a "$plugin" | awk -v plugin="$plugin" '
        function fault() { faults++; print kernel ":" $0 }
        function room() { return kernel ~ /block_gemv_sm80|gemv_q4_k/ ? 32 : 0 }
        $1 == "Function" { kernel = $NF }
        kernel !~ /gemv/ { next }
        $1 ~ /^REG:/ { kernels++; if ((kernel ~ /grouped_gemv/ && substr($1, 5) + 0 > 56) || substr($2, 7) + 0 > room()) fault() }
        /LDGSTS.*desc\[UR/ { copies++; if (/desc\[UR[0-9]*[13579]\]/) fault() }
        END {
            print plugin ": " kernels + 0 " kernels, " copies + 0 " copies, " faults + 0 " faults"
            exit !kernels || !copies || faults
        }' || exit
done
