// How a panel holds quantised weights. Each weight is a code of a few bits, and a quad is the codes of four consecutive
// inputs, one in each byte of a word. One group of one column takes as many words as a code has bits, and the same
// word of all columns lies side by side.
//
// The first words hold each code's low bits: 8, 4 or 2 of them, for one quad after another from the bottom of each
// byte. The remaining words hold any higher bits in the same way. So a shift and a mask give a quad of every column.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

constexpr int kQuads = kGroup / 4;

constexpr uint32_t in_each_byte(uint32_t value) { return value * 0x01010101u; }

// The `bits` bits from bit `first` up, of each of four bytes.
template <class Word = uint32_t> INLINE Word bit_fields(const char* bytes, int first, int bits) {
    return load<Word>(bytes) >> first & in_each_byte((1 << bits) - 1);
}

template <int Bits> struct BitPlanes {
    static constexpr int kLow = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, kHigh = Bits - kLow;
    static constexpr int kBytes = 4 * kPanel * Bits;  // of one group of a whole panel

    // `quad_at(index)` gives each quad of the group.
    template <class Quads> static INLINE void pack(char* group, int column, Quads quad_at) {
        uint32_t words[Bits] = {};
        UNROLLED for (int index = 0; index < kQuads; ++index) {
            uint32_t codes = quad_at(index);
            words[index * kLow / 8] |= (codes & in_each_byte((1 << kLow) - 1)) << index * kLow % 8;
            if constexpr (kHigh > 0)
                words[kLow + index * kHigh / 8] |= (codes >> kLow & in_each_byte((1 << kHigh) - 1)) << index * kHigh % 8;
        }
        UNROLLED for (int word = 0; word < Bits; ++word) store(group + 4 * (word * kPanel + column), words[word]);
    }

    // One quad of one column, or of a vector of columns.
    template <class Word = Words> static INLINE Word quad(const char* group, int column, int index) {
        auto word = [&](int number) { return group + 4 * (number * kPanel + column); };
        Word low = bit_fields<Word>(word(index * kLow / 8), index * kLow % 8, kLow);
        if constexpr (kHigh == 0) return low;
        else {
            Word high = load<Word>(word(kLow + index * kHigh / 8));
            int up = kLow - index * kHigh % 8;
            return low | ((up >= 0 ? high << up : high >> -up) & in_each_byte(((1 << kHigh) - 1) << kLow));
        }
    }
};

}  // namespace
}  // namespace foredraft
