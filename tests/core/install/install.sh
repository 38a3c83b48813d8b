#!/usr/bin/env bash
# Installs a build, moves the tree, and uses it from outside.
#     install.sh SOURCE_FOLDER BUILD_FOLDER [CUDA_FOLDER [NCCL_INCLUDE_FOLDER]]
# shellcheck source=tests/core/install/common.sh
source "$(dirname "$0")/common.sh"
build=$2 cuda=${3:-} nccl=${4:-}

cmake --install "$build" --prefix "$work/first" >/dev/null
mv first moved
moe=$work/moved/bin/moe
PKG_CONFIG_PATH=$(dirname "$(find "$work/moved" -name moe.pc)")
export PKG_CONFIG_PATH CMAKE_PREFIX_PATH=$work/moved
lib=$(pkg-config --variable=libdir moe) plugins=$(pkg-config --variable=plugindir moe)
check_command "$work/moved"
[[ $(grep -rlIF -e "$build" -e "$work/first" moved | wc -l) == 0 ]]

# Kernel instances are what grows. Debugging information is not counted.
cp -r moved stripped
find stripped -type f \( -name '*.so*' -o -name '*.a' -o -name moe \) -exec strip --strip-debug {} +
(($(du -sb stripped | cut -f1) < 30000000))

for header in moved/include/moe/*.h; do
    cc -std=c11 -pedantic -Wall -Wextra -Werror -fsyntax-only -I moved/include -x c "$header"
    c++ -std=c++17 -pedantic -Wall -Wextra -Werror -fsyntax-only -I moved/include -x c++ "$header"
done

for example in host own_weights plugin; do
    build_example "$example" -DCMAKE_BUILD_TYPE=Release
done
check_host 'cpu|reference' host/host
own_weights/own_weights
read -ra flags <<<"$(pkg-config --cflags --libs moe)"
cc examples/host/host.c "${flags[@]}" -Wl,-rpath,"$lib" -o by-pkg-config
check_host 'cpu|reference' ./by-pkg-config

# The static core has the same names as the shared one and no others, and needs no library of ours.
names() { nm --defined-only "$@" | awk 'NF == 3 && $2 != "A" { sub(/@.*/, "", $3); print $3 }' | sort; }
diff <(names --extern-only "$lib/libmoe.a") <(names --dynamic "$lib/libmoe.so")
read -ra flags <<<"$(pkg-config --static --cflags --libs moe)"
cc examples/host/host.c "${flags[@]/#-lmoe/-l:libmoe.a}" -o static-by-pkg-config
[[ $(ldd host/static_host ./static-by-pkg-config) != *libmoe* ]]
MOE_PLUGIN_PATH=$plugins check_host 'cpu|reference' ./static-by-pkg-config
# It finds plugins beside the program, whatever argv[0] says.
ln -s "$plugins" host/moe
check_host 'cpu|reference' bash -c 'exec -a by-pkg-config host/static_host "$@"' --

if command -v rustc && command -v bindgen && command -v clang; then
    # bindgen takes the newest libclang that it finds, but Debian's knows only the system's default one.
    LIBCLANG_PATH=${LIBCLANG_PATH:-$(realpath "$(clang -print-resource-dir)/../..")} examples/rust_host/build.sh
    check_host 'cpu|reference' ./rust_host
else
    echo "Skipped the Rust host: rustc, bindgen or clang is not installed"
fi

# check_gpu_host NAME ARGUMENT...: without a GPU, it must say that CUDA is what is wrong.
check_gpu_host() {
    local command=("$1/$1" "${@:2}" model model/io.safetensors out)
    if "$moe" probe model --platform cuda; then
        "${command[@]}"
        check_output 1e-2
    else
        echo "Skipped the output of $1: there is no GPU"
        [[ $("${command[@]}" 2>&1) == *"$1: "*@(NVIDIA|CUDA|cuda)* ]]
    fi
}

if [[ -n $cuda ]]; then
    build_example cuda_host "-DCUDAToolkit_ROOT=$cuda"
    check_gpu_host cuda_host
else
    echo "Skipped the CUDA host: no CUDA plugin is built"
fi
if [[ -n $nccl ]]; then
    build_example nccl_host "-DCUDAToolkit_ROOT=$cuda" "-DNCCL_INCLUDE=$nccl"
    NCCL_SOCKET_IFNAME=lo check_gpu_host nccl_host 1
else
    echo "Skipped the NCCL host: libmoe_nccl is not built"
fi

# An outside plugin, dropped into the folder, is listed, probed, chosen and held to the conformance suite.
cp plugin/example.so "$plugins"
[[ $("$moe" backends) == *example* ]]
[[ $("$moe" probe model --platform cpu --dtype f32 --json) =~ \"selected\":\ *\"example\" ]]
check_host example host/host
[[ $("$moe" verify --backend example --small) =~ \ [1-9][0-9]*\ passed.*\ 0\ failed ]]
