#!/usr/bin/env bash
# Installs the package from a wheel and from a git URL, deletes the sources, and uses both:   install.sh SOURCE PYTHON
set -euxo pipefail
source=$1 python=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset MOE_BACKEND MOE_PLUGIN_PATH LD_LIBRARY_PATH PYTHONPATH

# A repository of its own, so that uncommitted work is tested too.
mkdir repository
cp -r "$source"/{.gitignore,CMakeLists.txt,README.md,cmake,core,hosts,plugins,pyproject.toml} repository
git -C repository init -q
git -C repository add .
git -C repository -c user.name=test -c user.email=test@example.invalid commit -qm Test
cp -r "$source/tests/fixtures/checkpoints/ct-int4-channel" model

"$python" -m venv wheel
"$python" -m venv --without-pip git
pip=(wheel/bin/pip --quiet --disable-pip-version-check)
MOE_PLUGINS='cpu;reference' "${pip[@]}" wheel ./repository
"${pip[@]}" install --no-index moe_runtime-*-cp311-abi3-*.whl
"${pip[@]}" install numpy
MOE_PLUGINS=reference "${pip[@]}" --python git/bin/python install "git+file://$work/repository" numpy
rm -rf repository ./*.whl

cat >job.py <<'END'
import json
import sys

import moe_runtime
import numpy as np

def read(path, name=None):
    data = open(path, "rb").read()
    start = 8 + int.from_bytes(data[:8], "little")
    entry = json.loads(data[8:start])[name]
    first, last = entry["data_offsets"]
    return np.frombuffer(data[start + first : start + last], np.float32).reshape(entry["shape"]).copy()

input, expected = read("model/io.safetensors", "hidden_states"), read("model/io.safetensors", "expected")
layer = moe_runtime.Checkpoint("model").load(0, dtype="f32")
output = layer.run(input, np.empty_like(input))
assert layer.backend == sys.argv[1], layer
assert all(b.path.startswith(sys.prefix) for b in moe_runtime.backends() if b.path)
assert np.linalg.norm(output - expected) < 1e-4 * np.linalg.norm(expected)
END

for pair in wheel:cpu git:reference; do
    environment=${pair%:*} backend=${pair#*:}
    "$environment/bin/python" job.py "$backend"
    [[ $("$environment/bin/moe" run model --layer 0 --input model/io.safetensors --output out 2>&1) == *" $backend"* ]]
    rm out
done

for environment in wheel git; do
    licenses=$(echo "$environment"/lib/python3*/site-packages/moe_runtime-*.dist-info/licenses)
    [[ $(cd "$licenses" && echo *) == "dlpack.txt gguf.txt json-c.txt pcre2.txt" ]]
    grep -q 'Permission is hereby granted' "$licenses/json-c.txt"
    grep -q 'University of Cambridge' "$licenses/pcre2.txt"
    grep -q 'Apache License' "$licenses/dlpack.txt"
done

# vLLM finds the plugin, which is inside the wheel.
grep -A1 -F '[vllm.general_plugins]' wheel/lib/python3*/site-packages/moe_runtime-*.dist-info/entry_points.txt |
    grep -qx 'moe_runtime = moe_runtime.vllm:register'

# Nothing is asked of the machine but the C library.
package=$(echo wheel/lib/python3*/site-packages/moe_runtime)
[[ -f $package/py.typed ]]
needed=$(readelf -d "$package"/{*.so,bin/moe,lib/libmoe.so.1,lib/moe/*.so} | grep -o 'Shared library: .*')
[[ $needed == *libmoe.so.1* ]]
if grep -Ev '\[(lib(c|m|dl|pthread|moe)\.so|ld-linux)' <<<"$needed"; then
    exit 1
fi
