#!/usr/bin/env bash
# Installs Intel's OpenCL runtime for CPUs into the given folder. Unlike PoCL, it has f16 arithmetic, 16-bit block reads
# and sub-groups that run apart from each other, so only XMX is left to emulate.
set -euo pipefail

# The first needs the second, and does not say so.
requirements=(intel-opencl-rt==2026.2.0 intel-cmplr-lib-rt==2026.2.0)
[[ $(cat "$1/installed" 2>/dev/null) == "${requirements[*]}" ]] && exit 0
python3 -m venv --clear "$1"
"$1/bin/pip" install -q --disable-pip-version-check "${requirements[@]}"
echo "${requirements[*]}" >"$1/installed"
