#!/usr/bin/env bash
# Usage: granite.sh [TYPE...]
#
# Converts and quantizes trained Granite with llama.cpp's own tools, and fails unless its perplexity through
# libggml-moe.so is within 0.5% of stock's. It needs ./dev setup and a build, and takes about
# half an hour of one core.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
root=$(realpath "$here/../../..")
backend=$(realpath "${BUILD:-$root/build}/lib/libggml-moe.so")
llama=$root/.toolchains/ggml
tools=$llama/build/bin
python=$root/.toolchains/python/python/bin/python
work=$llama/granite
model=ibm-granite/granite-3.1-1b-a400m-instruct layers=24
# Rounding sends some tokens to other experts, which moves a chunk's perplexity by 1% either way, and that of all by 0.15%.
chunks=48
(($#)) || set -- Q4_K_M IQ4_XS

# once FILE COMMAND...: the command writes FILE.new, which is kept as FILE.
once() {
    [[ ! -e $1 ]] || return 0
    "${@:2}" >"$1.log" 2>&1 || { tail "$1.log" >&2 && exit 1; }
    mv "$1.new" "$1"
}

convert() {
    "$python" -m pip install -q --target "$work/packages" sentencepiece
    PYTHONPATH=$work/packages "$python" "$llama/source/convert_hf_to_gguf.py" --outtype bf16 --outfile bf16.gguf.new \
        "$("$python" -c "import huggingface_hub; print(huggingface_hub.snapshot_download('$model'))")"
}

# perplexity MODEL LOG. Without -ot, a build that links its backends does not read GGML_BACKEND_PATH.
perplexity() {
    "$tools/llama-perplexity" -m "$1" -ot exps=CPU -f text -c 512 --chunks "$chunks" -t "${JOBS:-$(nproc)}" \
        -lv 4 >"$2" 2>&1
}

result() {
    grep -oP 'Final estimate: PPL = \K[0-9.]+' "$1"
}

"$here/setup.sh" "$llama" llama-quantize llama-imatrix llama-perplexity
mkdir -p "$work"
cd "$work"
# English that comes with Python: its reference manual. The end calibrates, and the start is scored.
"$python" -c 'from pydoc_data.topics import topics; print(*topics.values())' >text
tail -c 20000 text >calibration
once bf16.gguf convert
once imatrix.gguf "$tools/llama-imatrix" -m bf16.gguf -f calibration -c 512 --chunks 4 --no-ppl -t "${JOBS:-$(nproc)}" \
    --output-format gguf -o imatrix.gguf.new

for type; do
    matrix=()
    [[ $type != IQ* ]] || matrix=(--imatrix imatrix.gguf)
    once "$type.gguf" "$tools/llama-quantize" "${matrix[@]}" bf16.gguf "$type.gguf.new" "$type" "${JOBS:-$(nproc)}"
    GGML_BACKEND_PATH=$backend perplexity "$type.gguf" "$type.ours.log"
    once "$type.stock.log" perplexity "$type.gguf" "$type.stock.log.new"
    stock=$(result "$type.stock.log") ours=$(result "$type.ours.log")
    echo "$type: stock $stock, ours $ours"
    if [[ $(grep -c 'moe-runtime: runs the experts of .* on cpu' "$type.ours.log") != "$layers" ]] ||
        ! grep -q 'moe-runtime: .* left 0 products' "$type.ours.log" || grep -q moe-runtime: "$type.stock.log"; then
        echo "The experts did not run where they should: see $work/$type.*.log" >&2
        exit 1
    fi
    awk "BEGIN { exit !($ours <= 1.005 * $stock && $ours >= 0.995 * $stock) }"
done
