#!/usr/bin/env bash
# Installs NVIDIA's disassembler into the given folder. It does not always come with nvcc.
set -euo pipefail

requirements=(nvidia-cuda-cuobjdump==13.2.86 nvidia-cuda-nvdisasm==13.2.86)
[[ $(cat "$1/installed" 2>/dev/null) == "${requirements[*]}" ]] && exit 0
python3 -m venv --clear "$1"
"$1/bin/pip" install -q --disable-pip-version-check "${requirements[@]}"
ln -s "$1"/lib/python3*/site-packages/nvidia/cu13/bin/{cuobjdump,nvdisasm} "$1/bin"
echo "${requirements[*]}" >"$1/installed"
