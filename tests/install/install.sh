#!/usr/bin/env bash
# Installs a build, moves the tree, and uses it from outside:   install.sh SOURCE_FOLDER BUILD_FOLDER
set -euxo pipefail
source=$1 build=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset MOE_BACKEND MOE_PLUGIN_PATH LD_LIBRARY_PATH

cmake --install "$build" --prefix "$work/first" >/dev/null
mv first moved
moe=$work/moved/bin/moe
PKG_CONFIG_PATH=$(dirname "$(find "$work/moved" -name moe.pc)")
export PKG_CONFIG_PATH
[[ $(ldd "$moe") == *"libmoe.so.1 => $work/moved/"* ]]

for header in moved/include/moe/*.h; do
    cc -std=c11 -pedantic -Wall -Werror -fsyntax-only -I moved/include -x c "$header"
    c++ -std=c++17 -pedantic -Wall -Werror -fsyntax-only -I moved/include -x c++ "$header"
done

for example in host plugin; do
    cmake -S "$source/examples/$example" -B "$example" -DCMAKE_PREFIX_PATH="$work/moved" -DCMAKE_BUILD_TYPE=Release >/dev/null
    cmake --build "$example"
done
read -ra flags <<<"$(pkg-config --cflags --libs moe)"
cc "$source/examples/host/host.c" "${flags[@]}" -Wl,-rpath,"$(pkg-config --variable=libdir moe)" -o by-pkg-config

model=$source/tests/fixtures/checkpoints/ct-int4-channel
"$moe" run "$model" --platform cpu --layer 0 --input "$model/io.safetensors" --output expected
for program in host/host ./by-pkg-config; do
    [[ $("$program" "$model" "$model/io.safetensors" got) =~ ^backend:\ (cpu|reference)$ ]]
    cmp expected got
    rm got
done

# An outside plugin, dropped into the folder, is listed, chosen and held to the conformance suite.
cp plugin/example.so "$(pkg-config --variable=plugindir moe)"
[[ $("$moe" backends) == *example* ]]
[[ $(host/host "$model" "$model/io.safetensors" got) == "backend: example" ]]
[[ $("$moe" verify --backend example --small) =~ \ [1-9][0-9]*\ passed.*\ 0\ failed ]]
