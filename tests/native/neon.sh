#!/usr/bin/env bash
# Cross-compiles the kernels for 64-bit Arm and checks them under qemu. Needs qemu-user and g++-aarch64-linux-gnu.
set -euo pipefail
cd "$(dirname "$0")/../.."

cmake -S . -B build/neon -G Ninja -DFOREDRAFT_SELFTEST=ON -DCMAKE_EXE_LINKER_FLAGS=-static \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
cmake --build build/neon

# The oldest kind of core comes first, on which an instruction from a later extension would fail.
for pair in cortex-a53:neon cortex-a76:neondot max:neoni8mm; do
    qemu-aarch64 -cpu "${pair%:*}" build/neon/selftest | tee build/neon/report.txt
    test "$(head -n 1 build/neon/report.txt)" = "checking ${pair#*:}"
done
