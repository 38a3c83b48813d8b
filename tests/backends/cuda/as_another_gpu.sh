#!/bin/sh
# Usage: as_another_gpu.sh PLUGIN_FOLDER GPU COMMAND...
#
# Runs a command on a Hopper that acts as another GPU, through the plugins of smaller_gpu.cmake in that folder. GPU is
# one of these, or several joined by "-":
#
#     blackwell    the driver compiles the PTX that Blackwell's kernels were assembled from, which has no wgmma
#     99kib        the shared memory of an RTX 3090, 4090 or 5090
#     few          8 multiprocessors
#     partition    a stream with 16 multiprocessors, on a device that reports them all
if [ "$(nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null)" != 9.0 ]; then
    echo "Skipped: it needs a Hopper GPU" >&2
    exit 77
fi
export MOE_PLUGIN_PATH="$1"
for trait in $(echo "$2" | tr - ' '); do
    case $trait in
    blackwell) export CUDA_FORCE_PTX_JIT=1 ;;
    99kib) export MOE_TEST_SHARED_KIB=99 ;;
    few) export MOE_TEST_PARTITION=8 MOE_TEST_MULTIPROCESSORS=8 ;;
    partition) export MOE_TEST_PARTITION=16 ;;
    *)
        echo "as_another_gpu.sh: $trait is no trait of a GPU" >&2
        exit 2
        ;;
    esac
done
shift 2
exec "$@"
