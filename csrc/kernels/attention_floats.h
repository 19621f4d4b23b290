// Attention's two matrix products over a cache in fp16, computed in fp32.
#pragma once

#include "head_cache.h"
#include "path_part.h"
#include "tiles.h"

namespace foredraft {
namespace {

constexpr int kSpanVectors = 4;
constexpr int kSpan = kSpanVectors * kLanes;  // slots, or value dimensions, that one tile covers
using QueryTiles = Tiles<kAccumulators / kSpanVectors>;
static_assert(kValueAlign % kSpan == 0 && kSpan % kPage == 0 && kBlockSlots % kSpan == 0);

void prepare_query(const HalfCache&, float*) {}

// kSpanVectors vectors of the cache, each repeated every `stride` elements.
struct Span {
    const uint16_t* vectors[kSpanVectors];
    int stride;
};

// out[row][0, kSpan) = the sum over k < count of factors[row][k] * span[k]. Prefetches `next`.
// For keys, a lane is a slot and k a dimension. For values it is the other way round, and the sum is added to `out`.
template <int Rows, bool Values>
__attribute__((noinline)) void span_tile(const float* factors, size_t factor_stride, const Span& span, int count, float* out,
                                         size_t out_stride, const Span& next) {
    Floats sum[Rows][kSpanVectors];
    UNROLLED for (int r = 0; r < Rows; ++r)
        UNROLLED for (int v = 0; v < kSpanVectors; ++v)
            sum[r][v] = Values ? load(out + r * out_stride + v * kLanes) : Floats{};
    for (size_t k = 0, at = 0; k < size_t(count); ++k, at += span.stride)
        UNROLLED for (int v = 0; v < kSpanVectors; ++v) {
            if (v * kLanes % kPage == 0) __builtin_prefetch(next.vectors[v] + at, 0, 2);
            Floats cached = widen(load<Halves>(span.vectors[v] + at));
            UNROLLED for (int r = 0; r < Rows; ++r) sum[r][v] = fma(splat(factors[r * factor_stride + k]), cached, sum[r][v]);
        }
    UNROLLED for (int r = 0; r < Rows; ++r)
        UNROLLED for (int v = 0; v < kSpanVectors; ++v) store(out + r * out_stride + v * kLanes, sum[r][v]);
}

// Scores every query against the chunk's slots, and a little beyond.
void score(const HalfCache& cache, const Chunk& chunk, const float* queries) {
    auto keys_from = [&](int slot) {
        Span span{{}, kPage};
        int last = (chunk.extent - 1) / kLanes * kLanes;
        for (int v = 0; v < kSpanVectors; ++v) span.vectors[v] = cache.key(lesser(slot + v * kLanes, last));
        return span;
    };
    size_t query_stride = cache.job.value_stride;
    QueryTiles tiles(chunk.count);
    for (int slot = chunk.first; slot < chunk.extent; slot += kSpan) {
        auto keys = keys_from(slot), next = keys_from(slot + kSpan);
        tiles.each([&]<int Rows>(int query) {
            span_tile<Rows, false>(queries + query * query_stride, query_stride, keys, cache.job.head_dim, chunk.at(query, slot),
                                   chunk.stride, next);
        });
    }
}

// Adds the values of slots [begin, end) to `count` queries' sums. `weights` starts at the weight of `begin`.
void add_slots(const HalfCache& cache, int begin, int end, const float* weights, size_t stride, int count, float* sums) {
    int sum_stride = cache.job.value_stride;
    auto values_from = [&](int slot, int dimension) {
        Span span{{}, sum_stride};
        for (int v = 0; v < kSpanVectors; ++v) span.vectors[v] = cache.value(slot) + dimension + v * kLanes;
        return span;
    };
    QueryTiles tiles(count);
    for (int slot = begin, stop; slot < end; slot = stop) {
        stop = lesser(end, round_up(slot + 1, kPage));
        int ahead = lesser(slot + 2 * kPage, end - 1) / kPage * kPage;
        for (int dimension = 0; dimension < cache.job.head_dim; dimension += kSpan) {
            auto values = values_from(slot, dimension), next = values_from(ahead, dimension);
            tiles.each([&]<int Rows>(int query) {
                span_tile<Rows, true>(weights + query * stride + (slot - begin), stride, values, stop - slot,
                                      sums + query * sum_stride + dimension, sum_stride, next);
            });
        }
    }
}

// Adds each query's weighted values to its sums: first the slots that all rows share, and then the rest of each row's path.
void add_values(const HalfCache& cache, const Chunk& chunk, float* sums) {
    int group = chunk.task.group, shared = chunk.shared;
    add_slots(cache, chunk.earliest, shared, chunk.at(0, chunk.earliest), chunk.stride, chunk.count, sums);
    for (int query = 0; query < chunk.count; query += group) {
        PathPart part = chunk.part_of(query);
        float* own = sums + query * cache.job.value_stride;
        add_slots(cache, shared, part.prefix, chunk.at(query, shared), chunk.stride, group, own);
        for (int i = 0; i < part.ancestor_count; ++i)
            add_slots(cache, part.ancestors[i], part.ancestors[i] + 1, chunk.at(query, part.prefix + i), chunk.stride, group, own);
    }
}

}  // namespace
}  // namespace foredraft
