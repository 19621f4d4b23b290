#!/usr/bin/env bash
# Builds a wheel for other Linux machines into dist/. From Python 3.12 on it uses the stable ABI, which is checked.
# Usage: wheel.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/../.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$1" -m venv "$scratch"
PATH=$scratch/bin:$PATH
pip install --quiet abi3audit auditwheel build patchelf

python -m build --quiet --wheel --outdir "$scratch/built"
wheel=$(echo "$scratch"/built/*.whl)
[[ $wheel != *-abi3-* ]] || abi3audit --strict --summary "$wheel"
auditwheel repair --wheel-dir dist "$wheel"
