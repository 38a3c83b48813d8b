#!/bin/sh
# Usage: strict_nvcc.sh NVCC ARGUMENT...
#
# Runs the compiler, and fails if ptxas says that it has serialized wgmma. Such a kernel is right but slow, and ptxas
# gives that as a note, which no option of nvcc turns into an error.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
*"Potential Performance Loss"*)
    echo "error: ptxas reports a loss of performance, which MOE_WERROR does not allow" >&2
    exit 1
    ;;
esac
exit $status
