# shellcheck shell=bash
# What the tests of installed trees share. Their first argument is the source folder. They work in a scratch folder.
set -euxo pipefail
source=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset MOE_BACKEND MOE_PLUGIN_PATH LD_LIBRARY_PATH
cp -r "$source/examples" examples
cp -r "$source/tests/fixtures/checkpoints/ct-int4-channel" model

# The values of a tensor in f32, one a line:   values FILE NAME
values() {
    local header_bytes offsets
    header_bytes=$(od -An -N8 -tu8 "$1")
    offsets=$(head -c $((8 + header_bytes)) "$1" | grep -aoP "\"$2\":\s*{[^}]*\"data_offsets\":\s*\[\K[^]]*")
    od -An -v -w4 -tf4 -j $((8 + header_bytes + ${offsets%,*})) -N $((${offsets#*,} - ${offsets%,*})) "$1"
}

# Fails unless the file "out" is within this relative L2 error of what transformers computes, and then removes it.
check_output() {
    paste <(values out hidden_states) <(values model/io.safetensors expected) | awk -v most="$1" '
        NF != 2 || /nan|inf/ { broken = 1 }
        { difference += ($1 - $2) ^ 2; size += $2 ^ 2 }
        END { exit broken || !(size > 0 && difference <= most ^ 2 * size) }'
    rm out
}

# check_host BACKEND_PATTERN PROGRAM...
check_host() {
    [[ $("${@:2}" model model/io.safetensors out) =~ ^backend:\ ($1)$ ]]
    check_output 1e-4
}

# The command of a tree runs a layer, and the loader takes nothing from outside that tree but the system's libraries.
check_command() {
    LD_DEBUG=files "$1/bin/moe" run model --platform cpu --layer 0 --input model/io.safetensors --output out 2>loaded
    check_output 1e-4
    grep -qF "calling init: $1/" loaded
    [[ $(grep 'calling init:' loaded | grep -cvF -e ": $1/" -e ': /lib' -e ': /usr/lib') == 0 ]]
}

# build_example NAME CMAKE_OPTION...
build_example() {
    cmake -S "examples/$1" -B "$1" "${@:2}" >/dev/null
    cmake --build "$1" >/dev/null
}

# What a build needs of the source folder, as a git repository.
make_repository() {
    git init -q -b main repository
    cp -r "$source"/{CMakeLists.txt,cmake,core,hosts,plugins} repository
    git -C repository add .
    git -C repository -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -qm Test
}
