// Products of bytes. Each branch below defines:
//   kByteOffset       128 where the weights' bytes are taken as unsigned, and else 0
//   dot4(sum, w, x)   adds to each lane the products of its four bytes. x's are signed, and none is -128.
//   kShortProducts    whether each pair of products is added in 16 bits, and so must fit them
//   dot2(sum, w, x)   if so, leaves the pairs' sums in the halves of each lane, which saves widening them
//   multiplied(sum, m)  what dot2 has added up, times the whole number from which `multiplier` made m
#pragma once

#include "simd.h"

namespace foredraft {
namespace {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// Narrows whole numbers that each fit a byte. For AVX2, GCC would take the vector apart.
INLINE Bytes to_bytes(Ints values) {
#if defined(FOREDRAFT_X86) && !defined(__AVX512F__)
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
    return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
    return __builtin_convertvector(values, Bytes);
#endif
}

// The same for four vectors of numbers from 0 to 255, whose bytes fill one.
INLINE Ints to_unsigned_bytes(Ints a, Ints b, Ints c, Ints d) {
#if defined(FOREDRAFT_X86) && !defined(__AVX512F__)
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(__m256i(a), __m256i(b)), _mm256_packs_epi32(__m256i(c), __m256i(d)));
    return Ints(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
    Bytes parts[] = {to_bytes(a), to_bytes(b), to_bytes(c), to_bytes(d)};
    return load<Ints>(parts);
#endif
}

// Replaces each byte, which is below 16, by that entry of the table.
INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
#if defined(FOREDRAFT_X86) && defined(__AVX512F__)
    return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), __m512i(indices)));
#elif defined(FOREDRAFT_X86)
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
#elif defined(FOREDRAFT_NEON)
    return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
#else
    uint8_t bytes[sizeof indices];
    store(bytes, indices);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load<Words>(bytes);
#endif
}

#if defined(FOREDRAFT_X86) && (defined(__AVX512VNNI__) || defined(__AVXVNNI__))

constexpr int kByteOffset = 128;
constexpr bool kShortProducts = false;
INLINE Ints dot4(Ints sum, Ints w, Ints x) {
#ifdef __AVX512VNNI__
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
#else
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x)));
#endif
}
INLINE Ints dot2(Ints sum, Ints w, Ints x) { return dot4(sum, w, x); }
INLINE Ints multiplied(Ints sum, Ints multiplier) { return sum * multiplier; }

#elif defined(FOREDRAFT_X86)

// From intrinsics, GCC makes all of a tile's products before it adds any, and spills them.
constexpr int kByteOffset = 128;
constexpr bool kShortProducts = true;
INLINE Ints dot4(Ints sum, Ints w, Ints x) {
    Ints product;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(product)
                 : "v"(w), "v"(x), "v"(splat(0x10001)));
    return sum;
}
INLINE Ints dot2(Ints sum, Ints w, Ints x) {
    Ints product;
    if (__builtin_constant_p(sum[0]) && sum[0] == 0)  // A sum that is known here is a run's start, and the same in every lane.
        asm volatile("vpmaddubsw %2, %1, %0" : "=v"(sum) : "v"(w), "v"(x));
    else asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(w), "v"(x));
    return sum;
}
INLINE Ints multiplied(Ints sum, Ints multiplier) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sum) : "v"(multiplier));
    return sum;
}

#else

constexpr int kByteOffset = 0;
constexpr bool kShortProducts = false;
INLINE Ints dot4(Ints sum, Ints w, Ints x) {
#if defined(FOREDRAFT_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sum, vreinterpretq_s8_s32(w), vreinterpretq_s8_s32(x));
#elif defined(FOREDRAFT_NEON)
    int8x16_t a = vreinterpretq_s8_s32(w), b = vreinterpretq_s8_s32(x);
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
    auto even = [](Ints bytes) { return Shorts(UnsignedShorts(bytes) << 8) >> 8; };
    Ints pairs = Ints(even(w) * even(x) + (Shorts(w) >> 8) * (Shorts(x) >> 8));
    return sum + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
#endif
}
INLINE Ints dot2(Ints sum, Ints w, Ints x) { return dot4(sum, w, x); }
INLINE Ints multiplied(Ints sum, Ints multiplier) { return sum * multiplier; }

#endif

// The lowest byte of each lane, which is signed, in the form that `multiplied` takes.
INLINE Ints multiplier(Words bytes) {
    if constexpr (!kShortProducts) return Ints(bytes << 24) >> 24;
    using EachByte = uint8_t __attribute__((vector_size(4 * kLanes)));
    EachByte repeated;
    UNROLLED for (int at = 0; at < 4 * kLanes; at += 2) repeated[at] = repeated[at + 1] = EachByte(bytes)[at / 4 * 4];
    return Ints(Shorts(repeated) >> 8);
}

}  // namespace
}  // namespace foredraft
