#!/usr/bin/env bash
# Installs SGLang from its makers' wheel into a virtual environment in the given folder.
set -euo pipefail

folder=$1 version=1.0.1
# What SGLang imports only on a GPU, or for audio, video, data sets and other hubs.
unused='cuda-|flashinfer|humming-|nvidia-|nvshmem|quack-|sgl-|sglang-kernel|tilelang|torch_memory_saver|torchaudio|torchcodec'
unused+='|tml-|timm|datasets|modelscope|outlines|numba|py-spy|blobfile|kernels'
# PyTorch is 5 GB, so it comes from vLLM's environment, although that is a release older than SGLang asks for.
lender=$(dirname "$folder")/engines/vllm-0.36 borrowed='torch==|torchvision=='

[[ -f $lender/installed ]] || bash "$(dirname "$0")/../engines/setup.sh" "$(dirname "$lender")"
wanted="$version $unused $(cat "$lender/installed")"
[[ $(cat "$folder/installed" 2>/dev/null) == "$wanted" ]] && exit 0

rm -rf "$folder/installed" "$folder/borrowed"
python3 -m venv --clear "$folder/venv"
site=$(echo "$folder"/venv/lib/python3*/site-packages)
# Everything is lent but vLLM itself, whose kernels SGLang would try to use. What pip installs comes first on the
# path, and it removes nothing from outside the environment.
mkdir "$folder/borrowed"
find "$lender"/lib/python3*/site-packages -mindepth 1 -maxdepth 1 ! -name 'vllm*' -exec ln -sr -t "$folder/borrowed" {} +
echo ../../../../borrowed >"$site/borrowed.pth"

pip=("$folder/venv/bin/pip" install -q --disable-pip-version-check --no-compile --no-warn-conflicts)
"${pip[@]}" --no-deps "sglang==$version"
sed -n 's/^Requires-Dist: //p' "$site"/sglang-*.dist-info/METADATA | grep -Ev "extra ==|^($unused|$borrowed)" >"$folder/requirements.txt"
"${pip[@]}" -r "$folder/requirements.txt" pytest
echo "$wanted" >"$folder/installed"
