#!/usr/bin/env bash
# Builds a wheel as a machine with an NVIDIA driver and no toolkit would:   install_cuda.sh SOURCE PYTHON
# The driver is an empty library. The whole project is configured, but only one small CUDA file is compiled.
set -euxo pipefail
source=$1 python=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset CUDACXX CUDA_PATH CUDAToolkit_ROOT MOE_PLUGINS PYTHONPATH

mkdir repository driver
cp -r "$source"/{.gitignore,CMakeLists.txt,README.md,cmake,core,hosts,plugins,pyproject.toml} repository
"$python" -m venv venv
cc -shared -o driver/libcuda.so.1 -x c /dev/null

# Every program on the PATH but nvcc.
mkdir programs
IFS=: read -ra folders <<<"$PATH"
for folder in "${folders[@]}"; do
    [[ ! -d $folder ]] || cp -sn "$folder"/* programs 2>/dev/null || true
done
rm -f programs/nvcc
export PATH=$work/programs CUDA_HOME=$work/none

# What the backend asks pip for.
venv/bin/pip install --quiet --disable-pip-version-check scikit-build-core
requirements() {
    (cd repository && PYTHONPATH=hosts/python/packaging ../venv/bin/python -c \
        'import moe_build; print(*moe_build.get_requires_for_build_wheel())')
}
if ! venv/bin/python -c 'import ctypes; ctypes.CDLL("libcuda.so.1")' 2>/dev/null; then
    [[ $(requirements) != *nvidia* ]]
    [[ $(MOE_PLUGINS=all requirements) == *nvidia-cuda-nvcc*nvidia-cutlass* ]]
fi
export LD_LIBRARY_PATH=$work/driver
[[ $(MOE_PLUGINS='cpu;reference' requirements) != *nvidia* ]]
[[ $(CUDACXX=/opt/nvcc requirements) != *nvcc* ]]
for release in $(requirements | grep -oP 'nvidia\S*==\K\S+'); do
    grep -qF "==$release" "$source/dev" "$source/plugins/cutlass_fp4/setup.sh"
done

# The small file stands in for the plugins, and links the CUDA runtime as they do.
cat >>repository/CMakeLists.txt <<'END'
set(CMAKE_CUDA_ARCHITECTURES 90)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
add_library(small MODULE small.cu)
target_include_directories(small PRIVATE ${MOE_CUTLASS_INCLUDE})
target_link_libraries(small PRIVATE CUDA::cudart_static)
install(TARGETS small DESTINATION moe_runtime COMPONENT small)
install(DIRECTORY ${MOE_LICENSE_FOLDER} DESTINATION ${SKBUILD_METADATA_DIR} COMPONENT small)
END
cat >repository/small.cu <<'END'
#include <cuda_bf16.h>
#include <cutlass/version.h>

__global__ void fill(__nv_bfloat16 *to) { to[threadIdx.x] = __float2bfloat16(CUTLASS_MAJOR); }
extern "C" void launch(__nv_bfloat16 *to) { fill<<<1, 32>>>(to); }
END
venv/bin/pip wheel --quiet --disable-pip-version-check ./repository --config-settings "build-dir=$work/build" \
    --config-settings build.targets=small --config-settings install.components=small

for plugin in cuda_fp8 cuda_marlin cutlass_fp4; do
    grep -qx "  $plugin: built" build/plugins.txt
done
grep -q '^CMAKE_CUDA_COMPILER:.*/site-packages/nvidia/cu13/bin/nvcc$' build/CMakeCache.txt
grep -q '^CUDA_cudart_static_LIBRARY:.*/site-packages/nvidia/cu13/' build/CMakeCache.txt
venv/bin/python -m zipfile --extract moe_runtime-*.whl unpacked
[[ $(readelf -S unpacked/moe_runtime/libsmall.so) == *.nv_fatbin* ]]
grep -q 'NVIDIA CUDA Toolkit' unpacked/*.dist-info/licenses/cuda-runtime.txt
grep -q 'Redistributions in binary form' unpacked/*.dist-info/licenses/cutlass.txt
