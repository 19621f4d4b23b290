// What the codes of a quantised format mean, and how inputs are rounded so that their products fit. A format provides:
//   kName, kBits             its name, and the size of one code
//   kOffset                  what the products see added to each weight
//   kLargest                 the most that the products see, with the offset added
//   bytes(quads)             what the products see of those codes
//   file_quad(block, input)  the quad that starts at this input, from a block as a file stores it
#pragma once

#include "bit_planes.h"
#include "dot.h"
#include "functions.h"

namespace foredraft {
namespace {

// For a format whose codes are its weights plus an offset.
template <int Bits, int Offset> struct PlainCodes {
    static constexpr int kBits = Bits, kOffset = Offset, kLargest = (1 << Bits) - 1;
    static INLINE Ints bytes(Words quads) { return Ints(quads); }
};

// For a format whose codes are its weights, as signed bytes.
struct SignedBytes {
    static constexpr int kBits = 8, kOffset = kByteOffset, kLargest = 127 + kOffset;
    static INLINE Ints bytes(Words quads) { return Ints(quads ^ in_each_byte(kOffset)); }
};

// The weights of one group of one column as whole numbers, before their scale.
template <class Traits> INLINE void read_weights(const char* group, int column, float* out) {
    uint32_t quads[greater(kQuads, kLanes)] = {};
    UNROLLED for (int index = 0; index < kQuads; ++index)
        quads[index] = BitPlanes<Traits::kBits>::template quad<uint32_t>(group, column, index);
    for (int index = 0; index < kQuads; index += kLanes) store(quads + index, Traits::bytes(load<Words>(quads + index)));
    for (int input = 0; input < kGroup; ++input) out[input] = int8_t((quads[input / 4] >> input % 4 * 8) - Traits::kOffset);
}

// Where a pair of products is added in 16 bits, large weights need both inputs together to stay within 128 steps. The
// products see no negative weight, so inputs of opposite signs cannot overflow, unless several quads are added up.
template <class Traits> constexpr bool kBoundsPairs = kShortProducts && Traits::kLargest * 2 * 127 >= 1 << 15;

// How many quads dot2 can add up, once `start_of` has taken the offset out.
template <class Traits> constexpr int kQuadsInSum =
    !kShortProducts ? kQuads
                    : ((1 << 15) - 1) / (greater(Traits::kOffset, Traits::kLargest - Traits::kOffset) * (kBoundsPairs<Traits> ? 128 : 254));

// Rounds `count` inputs to whole steps in `steps`, and returns the size of a step.
template <class Traits> INLINE float round_inputs(const float* values, int count, int8_t* steps, float least_step = 0) {
    using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
    auto with_next = [](Floats each) { return each + Floats(Pairs(each) >> 32); };
    Floats largest{};
    for (int i = 0; i < count / kLanes; ++i) {
        Floats sizes = magnitude(load(values + i * kLanes));
        if constexpr (kBoundsPairs<Traits>)
            sizes = kQuadsInSum<Traits> > 1 ? with_next(sizes) : greater(sizes, magnitude(with_next(load(values + i * kLanes))));
        largest = greater(largest, sizes);
    }
    float scale = greater(greater(max_lane(largest), 1e-30f) / 127, least_step);
    for (int i = 0; i < count / kLanes; ++i)
        store(steps + i * kLanes, to_bytes(lesser(greater(nearest_ints(load(values + i * kLanes) * (1 / scale)), splat(-127)), splat(127))));
    return scale;
}

INLINE int sum_of(const int8_t* steps, int count) {
    int sum = 0;
    for (int i = 0; i < count; ++i) sum += steps[i];
    return sum;
}

// The value from which dot2 must start, so that the weights' offset cancels over so many quads of inputs.
template <class Traits> INLINE int32_t start_of(const int8_t* steps, int quads) {
    Ints sum{}, offsets = splat(int32_t(in_each_byte(Traits::kOffset)));
    for (int quad = 0; Traits::kOffset && quad < quads; ++quad) sum = dot2(sum, offsets, splat(load<int32_t>(steps + 4 * quad)));
    return (kShortProducts ? Ints(-UnsignedShorts(sum)) : -sum)[0];
}

}  // namespace
}  // namespace foredraft
