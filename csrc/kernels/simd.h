// With dot.h and products.h, the only file that knows instruction sets.
// The kernels are written over these vectors and functions.
//
// Everything in this folder has internal linkage and avoids the standard library's templates: the linker keeps
// one copy of a shared inline function, and could pick the one compiled for a CPU that the user does not have.
#pragma once

#include <cstdint>

#if defined(FOREDRAFT_PORTABLE)
#elif defined(__AVX2__)
#define FOREDRAFT_X86
#include <immintrin.h>
#elif defined(__aarch64__)
#define FOREDRAFT_NEON
#include <arm_neon.h>
#endif

// Accumulators stay in registers only if every loop over them is unrolled, and the loops around those are not:
// given a long run of integer sums, GCC reorders them and runs out of registers.
#define UNROLLED _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")
#define INLINE inline __attribute__((always_inline))

namespace foredraft {
namespace {

#if defined(FOREDRAFT_X86) && defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(FOREDRAFT_X86)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(FOREDRAFT_NEON)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 8;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T> constexpr INLINE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> constexpr INLINE T greater(T a, T b) { return b > a ? b : a; }
constexpr int round_up(int value, int step) { return (value + step - 1) / step * step; }

template <class T = Floats> INLINE T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T> INLINE void store(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Floats magnitude(Floats value) { return Floats(Words(value) & 0x7fffffffu); }

// The vector at `from[at]`, with `fill` in the lanes at or past `size`.
INLINE Floats load_within(const float* from, int at, int size, float fill = 0) {
    if (at + kLanes <= size) return load(from + at);
    Floats value = splat(fill);
    for (int lane = 0; at + lane < size; ++lane) value[lane] = from[at + lane];
    return value;
}

// Combines the lanes pairwise, in a fixed order.
template <class Combine> INLINE float reduce(Floats value, Combine combine) {
    UNROLLED for (int width = kLanes / 2; width > 0; width /= 2) {
        Floats partners;
        UNROLLED for (int lane = 0; lane < kLanes; ++lane) partners[lane] = value[lane ^ width];
        value = combine(value, partners);
    }
    return value[0];
}

INLINE float sum_lanes(Floats value) { return reduce(value, [](Floats a, Floats b) { return a + b; }); }
INLINE float max_lane(Floats value) { return reduce(value, [](Floats a, Floats b) { return greater(a, b); }); }

// Each branch below defines:
//   fma(a, b, c)        a * b + c
//   widen(halves)       fp16 to fp32
//   narrow(floats)      fp32 within fp16's range to fp16, rounding to nearest
#if defined(FOREDRAFT_X86) && defined(__AVX512F__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats widen(Halves value) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(value)); }
INLINE Halves narrow(Floats value) { return Halves(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(FOREDRAFT_X86)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats widen(Halves value) { return _mm256_cvtph_ps(__m128i(value)); }
INLINE Halves narrow(Floats value) { return Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(FOREDRAFT_NEON)

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats widen(Halves value) { return vcvt_f32_f16(vreinterpret_f16_u16(value)); }
INLINE Halves narrow(Floats value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }

#else

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats widen(Halves value) {
    Words bits = __builtin_convertvector(value, Words);
    Floats size = Floats((bits & 0x7fffu) << 13) * 0x1p112f;  // moves the exponent, and normalises subnormals
    Words special = Words(size >= 65536.0f) & 0x7f800000u;    // infinity and NaN
    return Floats(Words(size) | special | (bits & 0x8000u) << 16);
}

INLINE Halves narrow(Floats value) {
    Floats size = magnitude(value);
    Words bits = Words(size);
    Words normal = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
    Words subnormal = Words(size + 0.5f) - Words(splat(0.5f));  // the addition rounds to fp16's smallest step
    return __builtin_convertvector((size < 0x1p-14f ? subnormal : normal) | (Words(value) >> 16 & 0x8000u), Halves);
}

#endif

}  // namespace
}  // namespace foredraft
