#pragma once

#include <mutex>
#include <string>

#include "check.h"
#include "dispatch.h"
#include "memory.h"
#include "pool.h"

namespace foredraft {

// An instruction set and some threads. Whatever uses the threads or the arena holds `busy`.
struct Device {
    Device(const std::string& instruction_set, int threads, int streams)
        : kernels(kernels_named(instruction_set)), streams(streams), pool(threads) {
        check(streams >= 1 && streams <= kStreams, "the number of streams is out of range");
    }

    const Kernels& kernels;
    const int streams;  // the most panels that a task of a few rows reads in turns, which changes no result
    Pool pool;
    Arena arena;
    std::mutex busy;
};

}  // namespace foredraft
