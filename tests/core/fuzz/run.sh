#!/usr/bin/env bash
# Usage: run.sh [SECONDS [READER...]]
# Fuzzes the config, GGUF, index and safetensors readers in turn, each for 20 minutes by default. The corpus, the logs and any
# failing input stay in $BUILD/fuzz, so a later run carries on. To repeat a failure: run.sh FILE READER
set -euo pipefail
shopt -s nullglob

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../../..")
work=$(realpath -m "${BUILD:-$root/build}")/fuzz
seconds=${1:-1200}
readers=("${@:2}")
((${#readers[@]})) || readers=(config gguf index safetensors)
export MOE_FUZZ_FIXTURES=$root/tests/fixtures/checkpoints MOE_FUZZ_WORDS=$work/words UBSAN_OPTIONS=print_stacktrace=1

build() {
    mkdir -p "$work"
    if ! clang -fsanitize=fuzzer,address -x c -o "$work/trial" - <<<'int LLVMFuzzerTestOneInput(void) { return 0; }'; then
        echo "Skipped: fuzzing needs Clang and its runtime libraries (tests/core/fuzz/packages.txt)"
        exit 77
    fi
    ! command -v ninja >/dev/null || export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}
    cmake -S "$root/tests/core/fuzz" -B "$work/build" -DCMAKE_C_COMPILER=clang >/dev/null
    cmake --build "$work/build" --parallel "${JOBS:-$(nproc)}" >/dev/null
}

# json-c finds keys by their hash, which tells the fuzzer nothing, so it is given every word that the reader knows.
write_words() {
    cat "$root"/core/checkpoint/{,formats/,gguf/}*.c | grep -v '^#include' | grep -o '"[^"]*"' | tr '|' '\n' | tr -d '"' |
        grep -E '^[A-Za-z0-9_.:/*+-]+$' | sort -u >"$work/words"
    sed 's/.*/"&"/' "$work/words" >"$work/dictionary"
}

header_of() {
    local bytes
    bytes=$(od -An -N8 -tu8 "$1")
    head -c $((8 + bytes)) "$1" | tail -c +9
}

# Each prints a fixture's seed after its name; input.h has the layout.
seed_config() {
    local side
    cat "$1/config.json"
    for side in "$1"/*quant*.json; do
        printf '\f%s\n' "${side##*/}"
        cat "$side"
    done
}

seed_index() {
    cat "$1/model.safetensors.index.json" 2>/dev/null ||
        printf '{"weight_map":{%s}}' "$(header_of "$1/model.safetensors" | grep -o '"[^"]*":{"dtype"' |
            sed 's/{.*/"whole.safetensors"/' | paste -sd,)"
}

seed_safetensors() {
    [[ ! -f $1/model.safetensors ]] || header_of "$1/model.safetensors"
}

write_seeds() {
    local fixture seeds=$work/$1/seeds
    mkdir -p "$seeds" "$work/$1/corpus"
    [[ $1 != gguf ]] || { cp "$root"/tests/core/fuzz/seeds/gguf/* "$seeds" && return; }
    for fixture in "$MOE_FUZZ_FIXTURES"/*; do
        { echo "${fixture##*/}" && "seed_$1" "$fixture"; } >"$seeds/${fixture##*/}"
    done
    # These reach what no fixture does.
    [[ $1 != config ]] || cp "$root"/tests/core/fuzz/seeds/config/* "$seeds"
    [[ $1 != safetensors ]] || cp "$MOE_FUZZ_FIXTURES/deepseek-v3/io.safetensors" "$seeds/whole-file"
}

fuzz() {
    local folder=$work/$1
    if ! "$work/build/fuzz_$1" "$folder/corpus" "$folder/seeds" -max_total_time="$seconds" -timeout=10 -max_len=65536 \
        -dict="$work/dictionary" -artifact_prefix="$folder/" 2>"$folder/log"; then
        tail -n 60 "$folder/log"
        return 1
    fi
    echo "$1: $(grep DONE "$folder/log")"
}

build
write_words
for reader in "${readers[@]}"; do
    if [[ -f $seconds ]]; then
        "$work/build/fuzz_$reader" "$seconds"
    else
        write_seeds "$reader"
        fuzz "$reader"
    fi
done
