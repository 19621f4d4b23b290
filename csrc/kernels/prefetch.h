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

// How often each of so many loops must tick, so that together they skip no cache line of these bytes.
constexpr int ticks_for(int bytes, int loops) { return (bytes + 64 * loops - 1) / (64 * loops); }

// Panels that lie `gap` bytes apart and are read in turns.
struct Streams {
    const char* first;
    size_t gap;
    int count, distance = kPrefetchDistance / 2 / count;  // streams that ask for more get less

    INLINE const char* operator[](int stream) const { return first + stream * gap; }
    INLINE const char* ahead(int stream) const { return (*this)[stream] + distance; }
};

}  // namespace
}  // namespace foredraft
