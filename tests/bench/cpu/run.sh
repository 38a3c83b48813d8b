#!/usr/bin/env bash
# Times the cpu backend beside kt-kernel, PyTorch and ggml. Arguments go to cpu_speed.py: try --help.
# It installs all of them under build-cpu-peers, which takes some minutes the first time.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
build=${BUILD:-$here/../../../build-cpu-peers}
if [[ ! -e $build/installed ]]; then
    python3 -m venv "$build"
    "$build/bin/pip" install --quiet torch==2.11.0 numpy
    "$build/bin/pip" install --quiet --no-deps kt-kernel==0.7.2
    touch "$build/installed"
fi
MOE_PLUGINS='cpu;reference' "$build/bin/pip" install --quiet "$here/../../.."
# The cpu backend asks for huge pages, and this gives them to the peers.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
BUILD=$build/ggml exec "$build/bin/python" "$here/cpu_speed.py" --ggml "$here/../ggml/run.sh" "$@"
