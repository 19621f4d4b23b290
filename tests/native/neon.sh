#!/usr/bin/env bash
# Cross-compiles the kernels for 64-bit Arm and checks them under qemu. Needs qemu-user and g++-aarch64-linux-gnu.
set -euo pipefail
cd "$(dirname "$0")/../.."

cmake -S . -B build/neon -G Ninja -DFOREDRAFT_SELFTEST=ON -DCMAKE_EXE_LINKER_FLAGS=-static \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
cmake --build build/neon
# The oldest kind of core, so that an instruction from a later extension would fail.
qemu-aarch64 -cpu cortex-a53 build/neon/selftest | tee build/neon/report.txt
grep -qx "checking neon" build/neon/report.txt
# And one with dot products.
qemu-aarch64 -cpu cortex-a76 build/neon/selftest | tee build/neon/report.txt
grep -qx "checking neondot" build/neon/report.txt
