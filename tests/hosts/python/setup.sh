#!/usr/bin/env bash
# Installs a Python with PyTorch and transformers into the given folder. conda-forge has a PyTorch for CPUs that is a
# download of 0.2 GB; PyPI's brings CUDA and is over ten times that, so it serves where there is a GPU or no micromamba.
set -euo pipefail

torch=2.13.0
requirements=(transformers==5.17.0 accelerate==1.16.0 compressed-tensors==0.21.0 peft==0.22.0 pytest)
installed=$(cat "$1/installed" 2>/dev/null || true)
[[ $installed == "$torch ${requirements[*]}" ]] && exit 0
# Only another PyTorch needs a new environment. pip brings the rest up to date in place.
if [[ ${installed%% *} != "$torch" ]]; then
    rm -rf "$1/python"
    if command -v micromamba >/dev/null && [[ ! -e /dev/nvidiactl ]]; then
        micromamba create -q -y -p "$1/python" -c conda-forge python=3.12 "pytorch=$torch=cpu_generic*" pip
    else
        python3 -m venv "$1/python"
        "$1/python/bin/pip" install -q --disable-pip-version-check --no-compile "torch==$torch"
    fi
fi
"$1/python/bin/pip" install -q --disable-pip-version-check --no-compile "${requirements[@]}"
echo "$torch ${requirements[*]}" >"$1/installed"
