// How keys and values lie in the cache: as fp16 (`uint16_t`), or as codes (`int8_t`) with a scale for each kGroup dimensions.
// `quantize_heads` in ops/reference/paged.py specifies the codes. A code times its scale is exact in fp32.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace foredraft {
namespace {

constexpr float kLargestHalf = 65504, kLargestCacheCode = 127;
constexpr float kLargestCacheScale = 515.5f;  // with the next fp16, the largest code would read back above kLargestHalf

template <class Element> constexpr bool kIsCode = sizeof(Element) == 1;

INLINE Floats clamped(Floats value, float limit) { return lesser(greater(value, splat(-limit)), splat(limit)); }

INLINE Floats read_cached(const uint16_t* halves, Floats) { return widen(load<Halves>(halves)); }
INLINE Floats read_cached(const int8_t* codes, Floats scales) { return widen(load<Bytes>(codes)) * scales; }

// Both forms saturate at fp16's largest value, and write whole vectors.
INLINE void encode_head(const float* in, int size, uint16_t* halves, uint16_t*) {
    for (int at = 0; at < size; at += kLanes) store(halves + at, narrow(clamped(load_within(in, at, size), kLargestHalf)));
}

// The scales lie kPage apart.
INLINE void encode_head(const float* in, int size, int8_t* codes, uint16_t* scales) {
    auto vector_at = [&](int at) { return clamped(load_within(in, at, size), kLargestHalf); };
    for (int first = 0; first < size; first += kGroup, scales += kPage) {
        int end = lesser(first + kGroup, size);
        Floats peaks{};
        for (int at = first; at < end; at += kLanes) peaks = greater(peaks, magnitude(vector_at(at)));
        Halves rounded = narrow(splat(lesser(max_lane(peaks) / kLargestCacheCode, kLargestCacheScale)));
        Floats scale = widen(rounded);
        *scales = rounded[0];
        for (int at = first; at < end; at += kLanes) {
            Floats steps = scale[0] > 0 ? clamped(vector_at(at) / scale, kLargestCacheCode) : Floats{};
            store(codes + at, __builtin_convertvector(nearest_ints(steps), Bytes));
        }
    }
}

// One key-value head of one sequence, as `HeadLayout` describes it.
template <class Element> struct HeadCache {
    const AttentionJob& job;
    const int32_t* table;
    int kv_head;

    Element* key(int slot) const { return part<Element>(slot, 0) + slot % kPage; }  // its dimensions lie kPage apart
    Element* value(int slot) const { return part<Element>(slot, job.layout.values) + slot % kPage * job.value_stride; }
    uint16_t* key_scales(int slot) const { return scales(slot, job.layout.key_scales, 0); }
    uint16_t* value_scales(int slot, int first_group = 0) const { return scales(slot, job.layout.value_scales, first_group); }

    void write_key(int slot, const float* head) const {
        Element encoded[kMaxHeadDim], *place = key(slot);
        int size = job.head_dim;
        encode_head(head, size, encoded, key_scales(slot));
        for (int i = 0; i < size; ++i) place[i * kPage] = encoded[i];
    }
    void write_value(int slot, const float* head) const { encode_head(head, job.head_dim, value(slot), value_scales(slot)); }

private:
    template <class T> T* part(int slot, size_t offset) const {
        return reinterpret_cast<T*>(job.cache + (size_t(table[slot / kPage]) * job.kv_heads + kv_head) * job.layout.size + offset);
    }
    uint16_t* scales(int slot, size_t offset, int group) const {
        return kIsCode<Element> ? part<uint16_t>(slot, offset) + group * kPage + slot % kPage : nullptr;
    }
};

}  // namespace
}  // namespace foredraft
