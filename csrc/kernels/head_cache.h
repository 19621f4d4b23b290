// Reads and writes one key-value head of one sequence, which lies in the cache as `HeadLayout` describes.
// Both forms saturate at fp16's largest value.
#pragma once

#include "bounded_bytes.h"
#include "hadamard.h"
#include "kernels.h"

namespace foredraft {
namespace {

constexpr float kLargestHalf = 65504;

struct HeadCache {
    const AttentionJob& job;
    const int32_t* table;
    int kv_head;

    template <class T> T* part(int slot, size_t offset) const {
        return reinterpret_cast<T*>(job.cache + (size_t(table[slot / kPage]) * job.kv_heads + kv_head) * job.layout.size + offset);
    }
    Floats bounded(const float* head, int at) const {
        return lesser(greater(load_within(head, at, job.head_dim), splat(-kLargestHalf)), splat(kLargestHalf));
    }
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

// A key or a value is padded with zeros, turned by a Hadamard transform of each kValueAlign dimensions, and rounded with one
// scale. A quad is the four bytes that `dot4` multiplies at once.
struct CodeCache : HeadCache {
    // A key's first quad of dimensions. Its next ones lie kPage apart. Each byte is a code plus kByteOffset.
    int32_t* key(int slot) const { return part<int32_t>(slot, 0) + slot % kPage; }
    // For each dimension, the quad of slots that holds this one.
    int32_t* values(int slot) const { return part<int32_t>(slot, job.layout.values) + slot % kPage / 4 * job.value_stride; }
    float* key_scale(int slot) const { return part<float>(slot, job.layout.scales) + slot % kPage; }
    float* value_scale(int slot) const { return key_scale(slot) + kPage; }

    void write_key(int slot, const float* head) const {
        int8_t codes[kMaxHeadDim];
        *key_scale(slot) = encode(head, codes);
        int32_t* place = key(slot);
        for (int i = 0, size = job.value_stride / 4; i < size; ++i) place[i * kPage] = int32_t(load<uint32_t>(codes + 4 * i) ^ in_each_byte(kByteOffset));
    }
    // Other slots of the quad may be written by other threads at the same time, so only this one's bytes are touched.
    void write_value(int slot, const float* head) const {
        int8_t codes[kMaxHeadDim], *place = reinterpret_cast<int8_t*>(values(slot)) + slot % 4;
        *value_scale(slot) = encode(head, codes);
        for (int i = 0, size = job.value_stride; i < size; ++i) place[4 * i] = codes[i];
    }

    void turn(const float* head, float* turned) const {
        for (int at = 0; at < job.value_stride; at += kLanes) store(turned + at, bounded(head, at));
        hadamard<kValueAlign>(turned, job.value_stride);
    }

private:
    float encode(const float* head, int8_t* codes) const {
        alignas(64) float turned[kMaxHeadDim];
        turn(head, turned);
        return BoundedBytes::quantize(turned, job.value_stride, codes);
    }
};

}  // namespace
}  // namespace foredraft
