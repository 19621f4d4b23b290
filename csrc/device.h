#pragma once

#include <mutex>
#include <string>

#include "dispatch.h"
#include "memory.h"
#include "pool.h"

namespace foredraft {

// An instruction set and some threads. Whatever uses the threads or the arena holds `busy`.
struct Device {
    Device(const std::string& instruction_set, int threads) : kernels(kernels_named(instruction_set)), pool(threads) {}

    const Kernels& kernels;
    Pool pool;
    Arena arena;
    std::mutex busy;
};

}  // namespace foredraft
