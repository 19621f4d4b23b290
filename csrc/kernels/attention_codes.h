// Attention's two matrix products over the 8-bit cache, computed in whole numbers. tests/integer_attention.py specifies them.
//
// A query is turned as the keys are, and rounded with one scale. A softmax weight is first multiplied by its value's scale,
// and then rounded with a scale for each kBlockSlots of the row's path. Sums of whole numbers are exact in any order, so a
// row gets the same bits wherever its ancestors lie.
#pragma once

#include "head_cache.h"
#include "path_part.h"
#include "products.h"
#include "tiles.h"

namespace foredraft {
namespace {

using CodeTiles = Tiles<kSharingRows>;
constexpr int kRun = BoundedBytes::kRun, kRunInputs = BoundedBytes::kRunInputs;
static_assert(kBlockSlots % kPanel == 0 && kValueAlign % kPanel == 0 && kRunInputs == kPage);

// ---- Scores ----

// A rounded query takes the place of its floats.
struct RoundedQuery {
    float step;
    int32_t starts[kMaxHeadDim / kRunInputs];  // cancel the keys' offset in each run, or with the first in all of them
    int8_t* steps() { return reinterpret_cast<int8_t*>(this + 1); }
    const int8_t* steps() const { return reinterpret_cast<const int8_t*>(this + 1); }
};
static_assert(sizeof(RoundedQuery) + kValueAlign <= kValueAlign * sizeof(float));

void prepare_query(const CodeCache& cache, float* query) {
    int width = cache.job.value_stride;
    alignas(64) float turned[kMaxHeadDim];
    cache.turn(query, turned);
    auto& rounded = *reinterpret_cast<RoundedQuery*>(query);
    rounded.step = round_inputs<BoundedBytes>(turned, width, rounded.steps(), BoundedBytes::least_step(turned, width));
    for (int at = 0; at < width; at += kShortProducts ? kRunInputs : width)
        rounded.starts[at / kRunInputs] = start_of<BoundedBytes>(rounded.steps() + at, kShortProducts ? kRun : width / 4);
}

// The keys of kPanel slots, a vector at a time.
struct KeyPanel {
    const int32_t* quads[kVectors];
    const float* scales[kVectors];
};

// scores[row][0, kPanel) for Rows queries that lie `width` floats apart. A lane is a slot. Prefetches `next`.
template <int Rows> __attribute__((noinline)) void
score_tile(const float* queries, int width, const KeyPanel& keys, const KeyPanel& next, float* scores, size_t stride) {
    auto query = [&](int row) { return reinterpret_cast<const RoundedQuery*>(queries + row * width); };
    ROLLED for (int first = 0; first < kVectors; first += kWidth<Rows>) {
        ProductTile<Rows> tile([&](int r) { return kShortProducts ? 0 : query(r)->starts[0]; });
        ROLLED for (int run = 0; run < width / kRunInputs; ++run) {
            auto codes = [&](int quad, int v) {
                size_t at = (run * kRun + quad) * kPage;
                if (v * kLanes % kPage == 0) __builtin_prefetch(next.quads[first + v] + at);
                return load<Ints>(keys.quads[first + v] + at);
            };
            auto start = [&](int r) { return query(r)->starts[run]; };
            tile.template add_run<kRun, dot2>(codes, query(0)->steps() + run * kRunInputs, width * sizeof(float), start);
        }
        UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) {
            __builtin_prefetch(next.scales[first + v]);
            UNROLLED for (int r = 0; r < Rows; ++r)
                store(scores + r * stride + (first + v) * kLanes, to_floats(tile.totals[r][v]) * load(keys.scales[first + v]) * query(r)->step);
        }
    }
}

// Scores every query against the chunk's slots, and a little beyond.
void score(const CodeCache& cache, const Chunk& chunk, const float* queries) {
    auto keys_from = [&](int slot) {
        KeyPanel panel;
        int last = (chunk.extent - 1) / kLanes * kLanes;
        for (int v = 0; v < kVectors; ++v) {
            int own = lesser(slot + v * kLanes, last);
            panel.quads[v] = cache.key(own), panel.scales[v] = cache.key_scale(own);
        }
        return panel;
    };
    int width = cache.job.value_stride;
    CodeTiles tiles(chunk.count);
    for (int slot = chunk.first; slot < chunk.extent; slot += kPanel) {
        auto keys = keys_from(slot), next = keys_from(slot + kPanel);
        tiles.each([&]<int Rows>(int query) { score_tile<Rows>(queries + query * width, width, keys, next, chunk.at(query, slot), chunk.stride); });
    }
}

// ---- Values ----

// Here the softmax weights are the unsigned bytes, and need no offset.
constexpr float kLargestWeightCode = 127 + kByteOffset;
constexpr float kLargestWeightSum = 254;  // of half a run, before rounding adds up to 4: 258 * 127 fits 16 bits
INLINE Ints weighted(Ints sum, Ints values, Ints weights) { return dot2(sum, weights, values); }

// The values in those pages of a block that some row's prefix reaches.
struct ValueBlock {
    int pages;
    const int32_t *values[kBlockSlots / kPage], *next[kBlockSlots / kPage];  // `next` is to be prefetched
    float scales[kBlockSlots] = {};

    ValueBlock(const CodeCache& cache, int begin, int longest) : pages((lesser(greater(longest - begin, 0), kBlockSlots) + kPage - 1) / kPage) {
        for (int page = 0; page < pages; ++page) {
            int slot = begin + page * kPage, ahead = lesser(slot + kBlockSlots, longest - 1) / kPage * kPage;
            values[page] = cache.values(slot), next[page] = cache.values(ahead);
            __builtin_memcpy(scales + page * kPage, cache.value_scale(slot), kPage * sizeof(float));
            __builtin_prefetch(cache.value_scale(ahead));
        }
    }
};

// One query's rounded weights in a block.
struct BlockWeights {
    int8_t codes[kBlockSlots];  // those of the prefix, by slot
    float step;
    bool has_ancestors;
    int32_t ancestor_sums[kMaxHeadDim];  // if so, what they add to the sums of whole numbers
};

// `weights` are a query's for the block, of which the first `own` are in its prefix. The next `count` belong to `ancestors`.
INLINE void round_softmax(const CodeCache& cache, const ValueBlock& block, const float* weights, int own, const int32_t* ancestors,
                          int count, BlockWeights& out) {
    float scaled[kBlockSlots];
    UNROLLED for (int at = 0; at < kBlockSlots; at += kLanes) store(scaled + at, load_within(weights, at, own) * load(block.scales + at));
    for (int i = 0; i < count; ++i) scaled[own + i] = weights[own + i] * *cache.value_scale(ancestors[i]);
    out.step = kShortProducts ? BoundedBytes::largest_sum(scaled, kBlockSlots, [](auto each) { return each; }) / kLargestWeightSum
                              : largest_size(scaled, kBlockSlots) / kLargestWeightCode;
    float inverse = out.step > 1e-32f ? 1 / out.step : 0;
    UNROLLED for (int at = 0; at < kBlockSlots; at += 4 * kLanes) {
        auto codes = [&](int vector) { return nearest_ints(load(scaled + at + vector * kLanes) * inverse); };
        store(out.codes + at, to_unsigned_bytes(codes(0), codes(1), codes(2), codes(3)));
    }
    out.has_ancestors = count > 0;
    for (int i = 0; i < count; ++i) {
        Ints code = splat(int32_t(uint32_t(uint8_t(out.codes[own + i])) << 8 * (ancestors[i] % 4)));
        out.codes[own + i] = 0;
        for (int at = 0; at < cache.job.value_stride; at += kLanes) {
            Ints before = i ? load<Ints>(out.ancestor_sums + at) : Ints{};
            store(out.ancestor_sums + at, dot4(before, code, load<Ints>(cache.values(ancestors[i]) + at)));
        }
    }
}

// Adds a block's weighted values to sums[Rows][width]. A lane is a dimension.
template <int Rows> __attribute__((noinline)) void value_tile(const BlockWeights* weights, const ValueBlock& block, int width, float* sums) {
    auto zero = [](int) { return 0; };
    ROLLED for (int first = 0; first < width; first += kWidth<Rows> * kLanes) {
        ProductTile<Rows> tile(zero);
        ROLLED for (int page = 0; page < block.pages; ++page) {
            auto codes = [&](int quad, int v) {
                size_t at = quad * width + first + v * kLanes;
                if (v * kLanes % kPage == 0) __builtin_prefetch(block.next[page] + at);
                return load<Ints>(block.values[page] + at);
            };
            tile.template add_run<kRun, weighted>(codes, weights->codes + page * kPage, sizeof *weights, zero);
        }
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) {
                int at = first + v * kLanes;
                Ints whole = weights[r].has_ancestors ? tile.totals[r][v] + load<Ints>(weights[r].ancestor_sums + at) : tile.totals[r][v];
                store(sums + r * width + at, fma(to_floats(whole), splat(weights[r].step), load(sums + r * width + at)));
            }
    }
}

// Adds each query's weighted values to its sums. All rows read a block of the cache together.
void add_values(const CodeCache& cache, const Chunk& chunk, float* sums) {
    int width = cache.job.value_stride, end = lesser(chunk.extent, (chunk.index + 1) * kChunkSlots);
    BlockWeights weights[kSharingRows];
    CodeTiles tiles(chunk.count);
    for (int begin = chunk.earliest / kBlockSlots * kBlockSlots; begin < end; begin += kBlockSlots) {
        ValueBlock block(cache, begin, chunk.longest);
        auto within = [&](int index) { return lesser(greater(index - begin, 0), kBlockSlots); };
        auto round_rows = [&](int first, int rows) __attribute__((noinline)) {
            for (int r = 0; r < rows; ++r) {
                const float* own = chunk.at(first + r, begin);
                if (begin + kBlockSlots <= chunk.shared) round_softmax(cache, block, own, kBlockSlots, nullptr, 0, weights[r]);
                else {
                    PathPart part = chunk.part_of(first + r);
                    int prefix = within(part.prefix), skipped = lesser(greater(begin - part.prefix, 0), part.ancestor_count);
                    round_softmax(cache, block, own, prefix, part.ancestors + skipped, within(part.end()) - prefix, weights[r]);
                }
            }
        };
        tiles.each([&]<int Rows>(int query) {
            round_rows(query, Rows);
            value_tile<Rows>(weights, block, width, sums + query * width);
        });
    }
}

}  // namespace
}  // namespace foredraft
