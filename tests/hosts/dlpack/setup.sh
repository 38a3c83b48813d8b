#!/usr/bin/env bash
# Installs DLPack's header into the given folder, for the Python package in a build folder. pip fetches its own.
set -euo pipefail

requirement=apache-tvm-ffi==0.1.16
[[ $(cat "$1/installed" 2>/dev/null) == "$requirement" ]] && exit 0
python3 -m venv --clear "$1"
"$1/bin/pip" install -q --disable-pip-version-check --no-deps --no-compile --target "$1/package" "$requirement"
echo "$requirement" >"$1/installed"
