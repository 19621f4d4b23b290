#!/usr/bin/env bash
# Runs the kernels' tests against a build with AddressSanitizer and UBSan. Needs GCC. Usage: sanitize.sh PYTHON
set -euo pipefail
python=$1
cd "$(dirname "$0")/../.."

cmake -S . -B build/sanitize -G Ninja -DFOREDRAFT_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_COMPILER=g++ \
    -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)"
cmake --build build/sanitize

# The interpreter is not instrumented, so the runtime is preloaded, and it frees little at exit, so leaks go unchecked.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
    "$python" - <<'PYTHON'
import importlib.util
import sys
from pathlib import Path

import pytest

[library] = Path("build/sanitize").glob("_native*.so")
spec = importlib.util.spec_from_file_location("foredraft.ops._native", library)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(["-q", "--capture=sys", "tests/ops", "tests/models/test_decoder.py", "-k", "not smollm2"]))
PYTHON
