# shellcheck shell=bash
# What the scripts here share. Their first argument is a build folder. They work in a scratch folder.
set -euo pipefail
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
source=$(realpath "$here/../../..")
build=$(realpath "${1:?give a build folder}")
model=$source/tests/fixtures/checkpoints/ct-int4-channel
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset MOE_BACKEND MOE_PLUGIN_PATH
export LC_ALL=C
CC=${CC:-cc}

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

# The names of the recorded releases, oldest first.
releases() {
    basename -s .api "$here"/releases/*.api | sort -V
}

# Copies today's headers to include/moe, and lists them in all.h.
gather_headers() {
    mkdir -p include/moe
    cp "$source"/{core,hosts/nccl}/include/moe/*.h include/moe
    (cd include && printf '#include <%s>\n' moe/*.h) >all.h
}

declarations() {
    "$CC" -std=c11 -E -dD -I include all.h | awk -f "$here/declarations.awk"
}

# keeps FILE: whether include/moe keeps these declarations. Padding is refused, since a field could be added there
# without changing struct_size.
keeps() {
    awk -f "$here/checks.awk" "$1" | cat all.h - >checks.c
    "$CC" -std=c11 -fsyntax-only -Wpadded -Werror -I include checks.c
}

# keys_of COMMAND ARGUMENT...: the path and the type of every value in its JSON, after the command's name.
keys_of() {
    "$build/bin/moe" "$@" --json | jq -r --arg command "$1" '
        paths as $path | ($path | map(if type == "number" then "[]" else "." + . end) | add) as $key
        | "\($command) \($key) \(getpath($path) | type)"'
}

# A key that is null here is listed as such only if it never has a value.
keys() {
    {
        keys_of backends
        keys_of inspect "$model"
        keys_of probe "$model" --platform cpu
        keys_of run "$model" --platform cpu --input "$model/io.safetensors" --output output.safetensors
        keys_of verify --case 'routing/top-64/*'
        keys_of verify --list
        keys_of bench "$model" --backend reference --tokens 1 --replays 1
    } | sort -u | awk '
        { key = $1 " " $2 }
        !(key in types) || $3 != "null" { types[key] = $3 }
        END { for (key in types) print key, types[key] }' | sort
}
