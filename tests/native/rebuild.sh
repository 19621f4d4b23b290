#!/usr/bin/env bash
# Runs the kernels' tests against another build: GCC's with AddressSanitizer and UBSan, or Clang's.
# Usage: rebuild.sh sanitize|clang PYTHON
set -euo pipefail
kind=$1 python=$2
cd "$(dirname "$0")/../.."

if [[ $kind == sanitize ]]; then
    options=(-DFOREDRAFT_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_COMPILER=g++)
    # The interpreter is not instrumented, so the runtime is preloaded, and it frees little at exit, so leaks go unchecked.
    variables=(LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0)
else
    options=(-DCMAKE_CXX_COMPILER=clang++) variables=(--)
fi
cmake -S . -B "build/$kind" -G Ninja "${options[@]}" \
    -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)"
cmake --build "build/$kind"

env "${variables[@]}" "$python" - "build/$kind" <<'PYTHON'
import importlib.util
import sys
from pathlib import Path

import pytest

[library] = Path(sys.argv[1]).glob("_native*.so")
spec = importlib.util.spec_from_file_location("foredraft.ops._native", library)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(["-q", "--capture=sys", "tests/ops", "tests/models/test_decoder.py", "-k", "not smollm2"]))
PYTHON
