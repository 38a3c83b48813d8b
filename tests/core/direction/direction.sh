#!/usr/bin/env bash
# Usage: direction.sh SOURCE BUILD
#
# A folder includes only those that the table allows it, and no object files of a target call each other in a circle.
set -euo pipefail
shopt -s globstar nullglob
source=$1 build=$2

# What a file may include beside the public headers and its own folder. The first pattern that matches counts.
allowed() {
    case $1 in
    core/include/* | core/base/*) ;;
    core/quant/*) echo base ;;
    core/runtime/* | core/checkpoint/*) echo base quant ;;
    core/cache/* | core/verify/self_check/*) echo base quant runtime ;;
    core/verify/* | core/cli/*) echo base verify ;;
    core/open.c) echo base runtime verify ;;
    plugins/*) echo base common ;;
    hosts/nccl/rows.c) echo base common ;; # it launches its three kernels as the CUDA plugins do
    hosts/*) echo base ;;
    esac
}

# Reads "FILE HEADER" lines, and prints those that point the wrong way.
wrong_ways() {
    local file header folder own
    while read -r file header; do
        folder=${header%%/*} own=${file#*/} own=${own%%/*}
        [[ $folder == .. || -d $source/core/$folder || -d $source/plugins/$folder ]] || continue
        [[ " $(allowed "$file") $own " == *" $folder "* ]] || echo "$file includes $header"
    done
}

includes() {
    grep -rHoP --include='*.[ch]' --include='*.cu' --include='*.cuh' --include='*.hpp' \
        '^#include "\K[^"]+/[^"]+' core plugins hosts | tr : ' '
}

# Prints "USER DEFINER" for the objects of one target.
uses() {
    nm --print-file-name --extern-only "$@" | awk '
        { split($1, at, ":") }
        $(NF - 1) == "U" { used[at[1] " " $NF] }
        $(NF - 1) == "T" { definer[$NF] = at[1] }
        END { for (use in used) { split(use, of, " "); if (of[2] in definer) print of[1], definer[of[2]] } }'
}

cd "$source"
[[ $(includes | wc -l) -gt 100 && -n $(wrong_ways <<<"core/quant/array.c common/cuda/launch.h") ]]
status=0
! includes | wrong_ways | grep . || status=1

targets=0
for target in "$build"/{core,plugins,hosts}/**/CMakeFiles/*.dir; do
    objects=()
    # An object whose source is gone stays in a build folder.
    while read -r object; do
        [[ ! -f $build/$object ]] || objects+=("$build/$object")
    done < <(grep -oP "(?<= -o )\S*${target##*/}/\S+\.o" "$build/compile_commands.json" |
        sed "s|^CMakeFiles/[^/]*|${target#"$build"/}|")
    ((${#objects[@]} > 1)) || continue
    targets=$((targets + 1))
    uses "${objects[@]}" | tsort >/dev/null || status=1
done
((targets >= 3))
exit $status
