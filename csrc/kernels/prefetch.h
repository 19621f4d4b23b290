#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

// Requests weights at an even pace. Bursts would stall the arithmetic, and pauses would idle the memory.
struct Prefetcher {
    const char* next;
    size_t step;

    INLINE void tick(int times = 1) {
        UNROLLED for (int time = 0; time < times; ++time, next += step) {
#ifdef FOREDRAFT_X86
            asm volatile("prefetcht1 (%0)" : : "r"(next));  // GCC would gather its own into a burst
#else
            __builtin_prefetch(next, 0, 2);
#endif
        }
    }
};

}  // namespace
}  // namespace foredraft
