// Elementary functions on vectors, good to a few units in the last place and the same in every lane.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

// Adding this rounds a small float to an integer, which is then found in the low bits.
constexpr float kRounder = 0x1.8p23f;

INLINE Ints nearest_ints(Floats value) { return Ints(Words(value + kRounder) - Words(splat(kRounder))); }

template <class... Rest> INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) return splat(constant);
    else return fma(polynomial(x, rest...), x, splat(constant));
}

// Saturates above e^88. Gives 0 below e^-60, which keeps slow subnormals out of later products.
INLINE Floats exp(Floats x) {
    Floats bounded = lesser(greater(x, splat(-60.0f)), splat(88.0f));
    Ints power = nearest_ints(bounded * 1.44269504f);
    Floats rest = fma(to_floats(power), splat(-0.693359375f), bounded);  // ln 2 in two parts
    rest = fma(to_floats(power), splat(2.12194440e-4f), rest);
    Floats series = polynomial(rest, 1.0f, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
    return x < -60.0f ? Floats{} : series * Floats((Words(power) + 127u) << 23);
}

// The same for x up to 0, as in a softmax, with half the operations. Its relative error is about 1e-7 * (2 - x).
INLINE Floats exp_of_negative(Floats x) {
    Floats rounded = fma(x, splat(1.44269504f), splat(kRounder)), rest = fma(x, splat(1.44269504f), kRounder - rounded);
    Floats series = polynomial(rest, 1.0f, 0.693146978f, 0.240222421f, 0.0555073373f, 0.00967151265f, 0.00132647274f);
    return x < -60.0f ? Floats{} : Floats(Words(series) + (Words(rounded) << 23));
}

// For positive normal x. With x = m 2^n and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
INLINE Floats log(Floats x) {
    Ints power = (Ints(x) - Ints(splat(0.70710678f))) >> 23;
    Floats m = Floats(Words(x) - (Words(power) << 23));
    Floats ratio = (m - 1.0f) / (m + 1.0f);
    Floats series = polynomial(ratio * ratio, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
    return fma(to_floats(power), splat(0.69314718f), ratio * series);
}

INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }

// x (1 + tanh u) / 2, with u = sqrt(2 / pi) (x + 0.044715 x^3). That is x sigmoid(2 u).
INLINE Floats gelu_tanh(Floats x) { return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x))); }

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

// gpt-oss caps the gate at 7, clips the value to +-7, and gives (value + 1) gate sigmoid(1.702 gate).
INLINE Floats clamped_swiglu(Floats gate, Floats value) {
    gate = lesser(gate, splat(7.0f));
    return (lesser(greater(value, splat(-7.0f)), splat(7.0f)) + 1.0f) * gate * sigmoid(1.702f * gate);
}

INLINE Floats apply_gate(Activation activation, Floats gate, Floats value) {
    switch (activation) {
        case Activation::silu: return silu(gate) * value;
        case Activation::gelu_tanh: return gelu_tanh(gate) * value;
        case Activation::sigmoid: return sigmoid(gate) * value;
        default: return clamped_swiglu(gate, value);
    }
}

// Of whole vectors. NaN counts for nothing.
INLINE float largest_size(const float* values, int count) {
    Floats largest{};
    for (int at = 0; at < count; at += kLanes) largest = greater(largest, magnitude(load(values + at)));
    return max_lane(largest);
}

// The factor by which RMSNorm scales `x`.
INLINE float inverse_rms(const float* x, int size, float eps) {
    Floats squares{};
    for (int at = 0; at < size; at += kLanes) {
        Floats value = load_within(x, at, size);
        squares = fma(value, value, squares);
    }
    return 1.0f / __builtin_sqrtf(sum_lanes(squares) / float(size) + eps);
}

}  // namespace
}  // namespace foredraft
