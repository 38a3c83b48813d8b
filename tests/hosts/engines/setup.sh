#!/usr/bin/env bash
# Installs each supported vLLM from its makers' wheel into a virtual environment of its own, in the given folder.
set -euo pipefail

# Kernel libraries and codecs that vLLM imports only on a GPU, or for audio and video. They are most of its download.
unused='torchaudio|torchcodec|PyNvVideoCodec|flashinfer|tilelang|nvidia-|quack-|tokenspeed-|humming-|fastsafetensors|instanttensor'

install_vllm() {
    local folder=$1 version=$2 wanted="$2 $unused"
    [[ $(cat "$folder/installed" 2>/dev/null) == "$wanted" ]] && return 0
    python3 -m venv --clear "$folder"
    local pip=("$folder/bin/pip" install -q --disable-pip-version-check --no-compile --no-warn-conflicts)
    "${pip[@]}" --no-deps "vllm==$version"
    sed -n 's/^Requires-Dist: //p' "$folder"/lib/python3*/site-packages/vllm-*.dist-info/METADATA |
        grep -Ev "extra ==|^($unused)" >"$folder/requirements.txt"
    "${pip[@]}" -r "$folder/requirements.txt" pytest
    echo "$wanted" >"$folder/installed"
}

for version in 0.26.0 0.36.0; do
    install_vllm "$1/vllm-${version%.*}" "$version"
done
