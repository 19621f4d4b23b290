// Reads and writes one key-value head of one sequence, which lies in the cache as `HeadLayout` describes.
// Both forms saturate at fp16's largest value.
#pragma once

#include "dot.h"
#include "functions.h"
#include "kernels.h"

namespace foredraft {
namespace {

constexpr float kLargestHalf = 65504, kLargestCacheCode = 127;
constexpr float kLargestCacheScale = 515.5f;  // with the next fp16, the largest code would read back above kLargestHalf

INLINE Floats clamped(Floats value, float limit) { return lesser(greater(value, splat(-limit)), splat(limit)); }

struct HeadCache {
    const AttentionJob& job;
    const int32_t* table;
    int kv_head;

    template <class T> T* part(int slot, size_t offset) const {
        return reinterpret_cast<T*>(job.cache + (size_t(table[slot / kPage]) * job.kv_heads + kv_head) * job.layout.size + offset);
    }
    Floats bounded(const float* head, int at) const { return clamped(load_within(head, at, job.head_dim), kLargestHalf); }
};

struct HalfCache : HeadCache {
    uint16_t* key(int slot) const { return part<uint16_t>(slot, 0) + slot % kPage; }  // its dimensions lie kPage apart
    uint16_t* value(int slot) const { return part<uint16_t>(slot, job.layout.values) + slot % kPage * job.value_stride; }

    void write_key(int slot, const float* head) const {
        uint16_t halves[kMaxHeadDim], *place = key(slot);
        encode(head, halves);
        for (int i = 0, size = job.head_dim; i < size; ++i) place[i * kPage] = halves[i];
    }
    void write_value(int slot, const float* head) const { encode(head, value(slot)); }

private:
    void encode(const float* head, uint16_t* halves) const {
        for (int at = 0; at < job.head_dim; at += kLanes) store(halves + at, narrow(bounded(head, at)));
    }
};

// `quantize_heads` in ops/reference/paged.py specifies the codes. A quad is the four bytes that `dot4` multiplies at once.
struct CodeCache : HeadCache {
    // A key's first quad of dimensions. Its next ones lie kPage apart. Each byte is a code plus kByteOffset.
    int32_t* key(int slot) const { return part<int32_t>(slot, 0) + slot % kPage; }
    // For each dimension, the quad of slots that holds this one.
    int32_t* values(int slot) const { return part<int32_t>(slot, job.layout.values) + slot % kPage / 4 * job.value_stride; }
    // The scale of the first group of dimensions. The next ones lie kPage apart.
    uint16_t* key_scales(int slot) const { return part<uint16_t>(slot, job.layout.key_scales) + slot % kPage; }
    uint16_t* value_scales(int slot) const { return part<uint16_t>(slot, job.layout.value_scales) + slot % kPage; }

    void write_key(int slot, const float* head) const {
        int32_t quads[kMaxHeadDim / 4], *place = key(slot);
        encode(head, key_scales(slot), [&](int at, Ints codes) { store(quads + at / 4, to_bytes(codes) ^ int8_t(kByteOffset)); });
        for (int i = 0, size = (job.head_dim + 3) / 4; i < size; ++i) place[i * kPage] = quads[i];
    }
    // Other slots of the quad may be written by other threads at the same time, so only this one's bytes are touched.
    void write_value(int slot, const float* head) const {
        int8_t* place = reinterpret_cast<int8_t*>(values(slot)) + slot % 4;
        encode(head, value_scales(slot), [&](int at, Ints codes) {
            for (int lane = 0; lane < kLanes; ++lane) place[4 * (at + lane)] = int8_t(codes[lane]);
        });
    }

private:
    template <class Write> INLINE void encode(const float* head, uint16_t* scales, Write write) const {
        for (int first = 0; first < job.head_dim; first += kGroup, scales += kPage) {
            int end = lesser(first + kGroup, job.head_dim);
            Floats peaks{};
            for (int at = first; at < end; at += kLanes) peaks = greater(peaks, magnitude(bounded(head, at)));
            Halves rounded = narrow(splat(lesser(max_lane(peaks) / kLargestCacheCode, kLargestCacheScale)));
            Floats scale = widen(rounded);
            *scales = rounded[0];
            for (int at = first; at < end; at += kLanes) {
                Floats steps = scale[0] > 0 ? clamped(bounded(head, at) / scale, kLargestCacheCode) : Floats{};
                write(at, nearest_ints(steps));
            }
        }
    }
};

}  // namespace
}  // namespace foredraft
