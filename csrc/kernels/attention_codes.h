// Attention's two matrix products over the 8-bit cache, computed in whole numbers. tests/integer_attention.py specifies them.
//
// A query is rounded with a scale for each kGroup dimensions. A softmax weight is first multiplied by its value's scale, and
// then rounded with a scale for each kBlockSlots of the row's path. Sums of whole numbers are exact in any order, so a row
// gets the same bits wherever its ancestors lie.
#pragma once

#include "head_cache.h"
#include "path_part.h"
#include "tiles.h"

namespace foredraft {
namespace {

// Where pairs of products are added in 16 bits, a key's unsigned byte leaves the query 7.
constexpr float kLargestQueryCode = kShortProducts ? 63 : 127, kLargestWeightCode = 127;
constexpr int kMaxGroups = kMaxHeadDim / kGroup;

constexpr int kCodeVectors = kAccumulators >= 24 ? 4 : 2;
constexpr int kCodeSpan = kCodeVectors * kLanes;  // slots, or value dimensions, that one tile covers
constexpr int kCodeRows = kAccumulators >= 24 ? 6 : 4;
using CodeTiles = Tiles<kCodeRows>;
static_assert(kBlockSlots % kCodeSpan == 0 && kValueAlign % kCodeSpan == 0);

// The factor that takes `peak` to `largest`. Numbers too small for that become zero.
INLINE float inverse_scale(float peak, float largest) { return peak > 1e-30f ? largest / peak : 0; }

// ---- Scores ----

// kGroup dimensions of a rounded query.
struct QueryGroup {
    int32_t quads[kGroup / 4];
    int32_t bias;  // what cancels the keys' kByteOffset
    float scale;
};

// Rounds a query in place.
void round_query(float* query, int head_dim) {
    static_assert(sizeof(QueryGroup) <= kGroup * sizeof(float));
    for (int first = 0; first < head_dim; first += kGroup) {
        Floats parts[kGroup / kLanes], peaks{}, total{};
        for (int i = 0; i < kGroup / kLanes; ++i)
            parts[i] = load_within(query, first + i * kLanes, head_dim), peaks = greater(peaks, magnitude(parts[i]));
        float peak = max_lane(peaks), inverse = inverse_scale(peak, kLargestQueryCode);
        QueryGroup group;
        for (int i = 0; i < kGroup / kLanes; ++i) {
            Ints codes = nearest_ints(greater(splat(-kLargestQueryCode), parts[i] * inverse));  // which bounds NaN
            store(group.quads + i * kLanes / 4, to_bytes(codes));
            total += to_floats(codes);
        }
        group.bias = -kByteOffset * int(sum_lanes(total)), group.scale = peak / kLargestQueryCode;
        store(query + first, group);
    }
}

struct KeySpan {
    const int32_t* quads[kCodeVectors];
    const uint16_t* scales[kCodeVectors];
};

// scores[row][0, kCodeSpan) for Rows rounded queries. A lane is a slot. Prefetches `next`.
template <int Rows>
__attribute__((noinline)) void score_tile(const float* queries, size_t query_stride, const KeySpan& keys, int head_dim, float* scores,
                                          size_t stride, const KeySpan& next) {
    for (int first = 0; first < head_dim; first += kGroup) {
        auto field = [&](int row, size_t offset) { return reinterpret_cast<const char*>(queries + row * query_stride + first) + offset; };
        Ints sum[Rows][kCodeVectors];
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < kCodeVectors; ++v)
                sum[r][v] = splat(load<int32_t>(field(r, __builtin_offsetof(QueryGroup, bias))));
        size_t quads = (lesser(kGroup, head_dim - first) + 3) / 4, at = first / 4 * kPage, scale = first / kGroup * kPage;
        ROLLED for (size_t quad = 0; quad < quads; ++quad, at += kPage) {
            Ints codes[kCodeVectors];
            UNROLLED for (int v = 0; v < kCodeVectors; ++v) {
                if (v * kLanes % kPage == 0) __builtin_prefetch(next.quads[v] + at);
                codes[v] = load<Ints>(keys.quads[v] + at);
            }
            UNROLLED for (int r = 0; r < Rows; ++r) {
                Ints query = splat(load<int32_t>(field(r, 4 * quad)));
                UNROLLED for (int v = 0; v < kCodeVectors; ++v) sum[r][v] = dot4(sum[r][v], codes[v], query);
            }
        }
        UNROLLED for (int v = 0; v < kCodeVectors; ++v) {
            if (v * kLanes % kPage == 0) __builtin_prefetch(next.scales[v] + scale);
            Floats key_scales = widen(load<Halves>(keys.scales[v] + scale));
            UNROLLED for (int r = 0; r < Rows; ++r) {
                float* out = scores + r * stride + v * kLanes;
                Floats factor = key_scales * load<float>(field(r, __builtin_offsetof(QueryGroup, scale)));
                store(out, fma(to_floats(sum[r][v]), factor, first ? load(out) : Floats{}));
            }
        }
    }
}

// Scores every query against the chunk's slots, and a little beyond. It overwrites the queries.
void score(const CodeCache& cache, const Chunk& chunk, float* queries) {
    auto keys_from = [&](int slot) {
        KeySpan span;
        int last = (chunk.extent - 1) / kLanes * kLanes;
        for (int v = 0; v < kCodeVectors; ++v) {
            int own = lesser(slot + v * kLanes, last);
            span.quads[v] = cache.key(own), span.scales[v] = cache.key_scales(own);
        }
        return span;
    };
    size_t query_stride = cache.job.value_stride;
    for (int query = 0; query < chunk.count; ++query) round_query(queries + query * query_stride, cache.job.head_dim);
    CodeTiles tiles(chunk.count);
    for (int slot = chunk.first; slot < chunk.extent; slot += kCodeSpan) {
        auto keys = keys_from(slot), next = keys_from(slot + 2 * kCodeSpan);
        tiles.each([&]<int Rows>(int query) {
            score_tile<Rows>(queries + query * query_stride, query_stride, keys, cache.job.head_dim, chunk.at(query, slot),
                             chunk.stride, next);
        });
    }
}

// ---- Values ----

// The values in those slots of a block that some row's prefix holds.
struct ValueBlock {
    int quads;
    const int32_t *values[kBlockSlots / 4], *next[kBlockSlots / 4];  // for each quad of slots; `next` is to be prefetched
    float scales[kMaxGroups][kBlockSlots];

    ValueBlock(const CodeCache& cache, int begin, int longest)
        : quads((lesser(greater(longest - begin, 0), kBlockSlots) + 3) / 4) {
        for (int quad = 0; quad < quads; ++quad) {
            values[quad] = cache.values(begin + 4 * quad);
            next[quad] = cache.values(lesser(begin + 4 * quad + kBlockSlots, longest - 1));
        }
        for (int at = 0; at < kBlockSlots; at += kLanes) {
            const uint16_t* halves = at < 4 * quads ? cache.value_scales(begin + at) : nullptr;
            const uint16_t* ahead = halves ? cache.value_scales(lesser(begin + at + kBlockSlots, longest - 1)) : nullptr;
            for (int group = 0; group * kGroup < cache.job.head_dim; ++group) {
                if (halves) __builtin_prefetch(ahead + group * kPage);
                store(scales[group] + at, halves ? widen(load<Halves>(halves + group * kPage)) : Floats{});
            }
        }
    }
};

// One query's rounded weights in a block, for each group of dimensions.
struct BlockWeights {
    int32_t quads[kMaxGroups][kBlockSlots / 4];  // those of the prefix, by slot
    float scales[kMaxGroups];
    bool has_ancestors;
    int32_t ancestor_sums[kMaxHeadDim];  // if so, what they add to the sums of whole numbers
};

// `weights` are a query's for the block, of which the first `own` are in its prefix. The next `count` belong to `ancestors`.
INLINE void round_weights(const CodeCache& cache, const ValueBlock& block, const float* weights, int own, const int32_t* ancestors,
                          int count, BlockWeights& out) {
    constexpr int kVectors = kBlockSlots / kLanes;
    float in_prefix[kBlockSlots], of_ancestors[kBlockSlots];
    const float* ancestor_weights = weights + own;
    if (own < kBlockSlots) {
        for (int at = 0; at < kBlockSlots; at += kLanes) store(in_prefix + at, load_within(weights, at, own));
        weights = in_prefix;
    }
    out.has_ancestors = count > 0;
    for (int group = 0; group * kGroup < cache.job.head_dim; ++group) {
        Floats scaled[kVectors], peaks{};
        UNROLLED for (int v = 0; v < kVectors; ++v) {
            scaled[v] = load(weights + v * kLanes) * load(block.scales[group] + v * kLanes);
            peaks = greater(peaks, scaled[v]);
        }
        float peak = max_lane(peaks);
        for (int i = 0; i < count; ++i) {
            of_ancestors[i] = ancestor_weights[i] * widen(cache.value_scales(ancestors[i])[group * kPage] - Halves{})[0];
            peak = greater(peak, of_ancestors[i]);
        }
        float inverse = inverse_scale(peak, kLargestWeightCode);
        out.scales[group] = peak / kLargestWeightCode;
        UNROLLED for (int v = 0; v < kVectors; v += 4) {
            auto codes = [&](int i) { return nearest_ints(scaled[v + i] * inverse); };
            store(out.quads[group] + v * kLanes / 4, to_bytes(codes(0), codes(1), codes(2), codes(3)));
        }
        for (int i = 0; i < count; ++i) {
            Ints code = Ints(Words(nearest_ints(splat(of_ancestors[i] * inverse))) << 8 * (ancestors[i] % 4));
            for (int at = group * kGroup; at < (group + 1) * kGroup; at += kLanes) {
                Ints before = i ? load<Ints>(out.ancestor_sums + at) : Ints{};
                store(out.ancestor_sums + at, dot4(before, code, load<Ints>(cache.values(ancestors[i]) + at)));
            }
        }
    }
}

// Adds a block's weighted values to the sums of Rows queries. A lane is a dimension.
template <int Rows>
__attribute__((noinline)) void value_tile(const BlockWeights* weights, const ValueBlock& block, int head_dim, float* sums, size_t stride) {
    for (int first = 0; first < head_dim; first += kCodeSpan) {
        size_t groups[kCodeVectors];  // Dimensions beyond the last group are padding, and borrow its weights.
        UNROLLED for (int v = 0; v < kCodeVectors; ++v) groups[v] = lesser(first + v * kLanes / kGroup * kGroup, head_dim - 1) / kGroup;
        Ints sum[Rows][kCodeVectors];
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < kCodeVectors; ++v) {
                int at = first + v * kLanes;
                sum[r][v] = weights[r].has_ancestors && at < head_dim ? load<Ints>(weights[r].ancestor_sums + at) : Ints{};
            }
        ROLLED for (size_t quad = 0; quad < size_t(block.quads); ++quad) {
            Ints codes[kCodeVectors];
            UNROLLED for (int v = 0; v < kCodeVectors; ++v) {
                if (v * kLanes % kPage == 0) __builtin_prefetch(block.next[quad] + first + v * kLanes);
                codes[v] = load<Ints>(block.values[quad] + first + v * kLanes);
            }
            UNROLLED for (int r = 0; r < Rows; ++r)
                UNROLLED for (int v = 0; v < kCodeVectors; ++v)
                    sum[r][v] = dot4(sum[r][v], splat(weights[r].quads[groups[v]][quad]), codes[v]);
        }
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < kCodeVectors; ++v) {
                float* out = sums + r * stride + first + v * kLanes;
                store(out, fma(to_floats(sum[r][v]), splat(weights[r].scales[groups[v]]), load(out)));
            }
    }
}

// Adds each query's weighted values to its sums. All rows read a block of the cache together.
void add_values(const CodeCache& cache, const Chunk& chunk, float* sums) {
    int width = cache.job.value_stride, end = lesser(chunk.extent, (chunk.index + 1) * kChunkSlots);
    BlockWeights weights[kCodeRows];
    CodeTiles tiles(chunk.count);
    for (int begin = chunk.earliest / kBlockSlots * kBlockSlots; begin < end; begin += kBlockSlots) {
        ValueBlock block(cache, begin, chunk.longest);
        auto within = [&](int index) { return lesser(greater(index - begin, 0), kBlockSlots); };
        auto round_rows = [&](int first, int rows) __attribute__((noinline)) {
            for (int r = 0; r < rows; ++r) {
                const float* own = chunk.at(first + r, begin);
                if (begin + kBlockSlots <= chunk.shared) round_weights(cache, block, own, kBlockSlots, nullptr, 0, weights[r]);
                else {
                    PathPart part = chunk.part_of(first + r);
                    int prefix = within(part.prefix), skipped = lesser(greater(begin - part.prefix, 0), part.ancestor_count);
                    round_weights(cache, block, own, prefix, part.ancestors + skipped, within(part.end()) - prefix, weights[r]);
                }
            }
        };
        tiles.each([&]<int Rows>(int query) {
            round_rows(query, Rows);
            value_tile<Rows>(weights, block, cache.job.head_dim, sums + query * width, width);
        });
    }
}

}  // namespace
}  // namespace foredraft
