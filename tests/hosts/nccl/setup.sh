#!/usr/bin/env bash
# NCCL, for libmoe_nccl to compile against and for its test to link.
set -euo pipefail
prefix=$1

[[ ! -f $prefix/env ]] || exit 0
python3 -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target "$prefix" nvidia-nccl-cu13==2.28.9
echo "export NCCL_ROOT=\${NCCL_ROOT:-${prefix@Q}/nvidia/nccl}" >"$prefix/env"
