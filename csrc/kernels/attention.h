// Paged tree attention. The rows of a sequence read its keys and its shared values once, together.
//
// A row must get the bits that it would get as a plain decoding step. A score is one lane's sum over the head, so
// it does not matter in which slot its key lies. Each row's scores are then put in the order of its own path, and
// the softmax, the sum of values and the merging of chunks all run in that order. Slots before a row's window get a
// weight of zero, which changes no sum.
#pragma once

#include "kernels.h"
#include "functions.h"
#include "head_cache.h"
#include "tiles.h"

namespace foredraft {
namespace {

constexpr int kSpanVectors = 4;
constexpr int kSpan = kSpanVectors * kLanes;  // slots, or value dimensions, that one tile covers
using QueryTiles = Tiles<kAccumulators / kSpanVectors>;
static_assert(kValueAlign % kSpan == 0 && kSpan % kPage == 0 && kChunkSlots % kSpan == 0);

// A head of the input. If it has an RMSNorm, the result is put in `out`.
INLINE const float* normalized(const AttentionJob& job, int row, int head, const float* norm, float* out) {
    const float* in = job.qkv + row * job.qkv_stride + head * job.head_dim;
    if (!norm) return in;
    float factor = inverse_rms(in, job.head_dim, job.eps);
    for (int i = 0; i < job.head_dim; ++i) out[i] = in[i] * factor * norm[i];
    return out;
}

// Copies a query or key head, with its RMSNorm if the model has one, and applies RoPE to it.
INLINE void rotate(const AttentionJob& job, int row, int head, const float* norm, float scale, float* out) {
    const float* in = normalized(job, row, head, norm, out);
    int half = job.rope_dim / 2;
    const float *cos = job.rope_table + row * job.rope_stride, *sin = cos + half;
    for (int i = job.rope_dim; i < job.head_dim; ++i) out[i] = in[i] * scale;
    for (int i = 0; i < half; ++i) {
        float first = in[i], second = in[half + i];
        out[i] = (first * cos[i] - second * sin[i]) * scale;
        out[half + i] = (second * cos[i] + first * sin[i]) * scale;
    }
}

template <class Element> void store_rows_as(const AttentionJob& job, int begin, int end, int kv_head) {
    HeadCache<Element> cache{job, job.rows[begin].table, kv_head};
    for (int row = begin; row < end; ++row) {
        float head[kMaxHeadDim];
        rotate(job, row, job.heads + kv_head, job.key_norm, 1, head);
        cache.write_key(job.rows[row].slot, head);
        cache.write_value(job.rows[row].slot, normalized(job, row, job.heads + job.kv_heads + kv_head, job.value_norm, head));
    }
}

void store_rows(const AttentionJob& job, int begin, int end, int kv_head) {
    (job.layout.quantized ? store_rows_as<int8_t> : store_rows_as<uint16_t>)(job, begin, end, kv_head);
}

// kSpanVectors vectors of the cache, each repeated every `stride` elements. Codes also have where their scales start.
template <class Element> struct Span {
    const Element* vectors[kSpanVectors];
    int stride;
    const uint16_t* scales[kSpanVectors];
};

// out[row][0, kSpan) = the sum over k < count of factors[row][k] * span[k]. Prefetches `next`.
// For keys, a lane is a slot and k a dimension. For values it is the other way round, and the sum is added to `out`.
template <int Rows, bool Values, class Element>
__attribute__((noinline)) void span_tile(const float* factors, size_t factor_stride, const Span<Element>& span, int count,
                                         float* out, size_t out_stride, const Span<Element>& next) {
    constexpr bool quantized = kIsCode<Element>;
    constexpr size_t run = Values ? 1 : kGroup;  // the steps of k for which the scales hold
    Floats sum[Rows][kSpanVectors];
    UNROLLED for (int r = 0; r < Rows; ++r)
        UNROLLED for (int v = 0; v < kSpanVectors; ++v)
            sum[r][v] = Values ? load(out + r * out_stride + v * kLanes) : Floats{};
    for (size_t k = 0, at = 0; k < size_t(count);) {
        Floats scales[kSpanVectors] = {};
        if constexpr (quantized)
            UNROLLED for (int v = 0; v < kSpanVectors; ++v) {
                size_t scale = Values ? k : k / kGroup * kPage;
                bool shares = Values && v * kLanes % kGroup != 0;
                if (!shares) __builtin_prefetch(next.scales[v] + scale, 0, 2);
                scales[v] = shares ? scales[v - 1] : widen(Values ? span.scales[v][scale] - Halves{} : load<Halves>(span.scales[v] + scale));
            }
        for (size_t stop = quantized ? lesser(k + run, size_t(count)) : count; k < stop; ++k, at += span.stride)
            UNROLLED for (int v = 0; v < kSpanVectors; ++v) {
                if (v * kLanes % kPage == 0) __builtin_prefetch(next.vectors[v] + at, 0, 2);
                Floats cached = read_cached(span.vectors[v] + at, scales[v]);
                UNROLLED for (int r = 0; r < Rows; ++r)
                    sum[r][v] = fma(splat(factors[r * factor_stride + k]), cached, sum[r][v]);
            }
    }
    UNROLLED for (int r = 0; r < Rows; ++r)
        UNROLLED for (int v = 0; v < kSpanVectors; ++v) store(out + r * out_stride + v * kLanes, sum[r][v]);
}

// Scores every query against slots [first, extent), and a little beyond. `first` is a multiple of kSpan, and is where
// each query's `scores` start.
template <class Element>
void score(const HeadCache<Element>& cache, const float* queries, int count, int first, int extent, float* scores, size_t stride) {
    auto keys_from = [&](int slot) {
        Span<Element> span{{}, kPage, {}};
        int last = (extent - 1) / kLanes * kLanes;
        for (int v = 0; v < kSpanVectors; ++v) {
            int own = lesser(slot + v * kLanes, last);
            span.vectors[v] = cache.key(own), span.scales[v] = cache.key_scales(own);
        }
        return span;
    };
    size_t query_stride = cache.job.value_stride;
    QueryTiles tiles(count);
    for (int slot = first; slot < extent; slot += kSpan) {
        auto keys = keys_from(slot), next = keys_from(slot + kSpan);
        tiles.each([&]<int Rows>(int query) {
            span_tile<Rows, false>(queries + query * query_stride, query_stride, keys, cache.job.head_dim,
                                   scores + query * stride + (slot - first), stride, next);
        });
    }
}

// The part of a row's path that lies in one chunk: the slots from the chunk's start up to `prefix`, and then `ancestors`.
struct PathPart {
    const int32_t* ancestors;
    int prefix, ancestor_count;
    int start;  // the index on the path at which the window begins, within this part

    PathPart(const AttentionJob& job, const AttentionRow& row, int chunk) {
        int low = chunk * kChunkSlots, high = low + kChunkSlots;
        auto ancestors_before = [&](int index) { return lesser(greater(index - row.prefix, 0), row.ancestor_count); };
        ancestors = row.ancestors + ancestors_before(low);
        ancestor_count = ancestors_before(high) - ancestors_before(low);
        prefix = lesser(greater(row.prefix, low), high);
        start = lesser(greater(window_start(job, row), low), end());
    }

    int end() const { return prefix + ancestor_count; }
};

// A view of what `chunk_result_size` describes.
template <class Float> struct ChunkResult {
    Float *sums, *peaks, *totals;

    ChunkResult(Float* floats, int queries, size_t width) : sums(floats), peaks(sums + queries * width), totals(peaks + queries) {}
};

// Turns one query's scores by slot into unnormalised softmax weights in path order, and returns their sum. Both start at
// `first`, and weights before the window become zero. `peak` rises to the largest score.
float weigh(const PathPart& part, int first, float& peak, float* scores, float* spare) {
    for (int i = 0; i < part.ancestor_count; ++i) spare[i] = scores[part.ancestors[i] - first];
    for (int i = 0; i < part.ancestor_count; ++i) scores[part.prefix + i - first] = spare[i];
    for (int i = 0; i < part.start - first; ++i) scores[i] = -kInfinity;
    int length = part.end() - first;
    store(scores + length, splat(-kInfinity));
    Floats largest = splat(peak), total{};
    for (int at = 0; at < length; at += kLanes) largest = greater(largest, load(scores + at));
    float shift = peak = max_lane(largest);
    for (int at = 0; at < length; at += kLanes) {
        Floats weights = exp(load(scores + at) - shift);
        store(scores + at, weights);
        total += weights;
    }
    return sum_lanes(total);
}

// Adds the values of slots [begin, end) to `count` queries' sums. `weights` starts at the weight of `begin`.
template <class Element>
void add_values(const HeadCache<Element>& cache, int begin, int end, const float* weights, size_t stride, int count,
                float* sums) {
    int sum_stride = cache.job.value_stride;
    auto values_from = [&](int slot, int dimension) {
        Span<Element> span{{}, sum_stride, {}};
        for (int v = 0, at = dimension; v < kSpanVectors; ++v, at += kLanes)
            span.vectors[v] = cache.value(slot) + at, span.scales[v] = cache.value_scales(slot, at / kGroup);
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

INLINE float query_scale(const AttentionJob& job, const AttentionRow& row) {
    if (job.growth == 0) return job.scale;
    return job.scale * (1 + job.growth * log(splat(1 + float(greater(0, row.position) / job.growth_period)))[0]);
}

INLINE float sink_of(const AttentionJob& job, int head) { return job.sinks ? job.sinks[head] : -kInfinity; }

// The peak before any score is seen. It is finite, so that scores of -inf get a weight of zero.
INLINE float first_peak(const AttentionJob& job, int head) { return greater(sink_of(job, head), -__FLT_MAX__); }

template <class Element>
void attend_chunk_as(const AttentionJob& job, const AttentionTask& task, int chunk, float* floats, float* scratch) {
    HeadCache<Element> cache{job, job.rows[task.begin].table, task.first_head / (job.heads / job.kv_heads)};
    int group = task.group, count = (task.end - task.begin) * group;  // query = (row - begin) * group + member
    auto part_of = [&](int query) { return PathPart(job, job.rows[task.begin + query / group], chunk); };
    int shared = (chunk + 1) * kChunkSlots, earliest = shared, first = shared, extent = 0;
    for (int query = 0; query < count; query += group) {
        PathPart part = part_of(query);
        shared = lesser(shared, part.prefix);
        earliest = lesser(earliest, lesser(shared, part.start));
        extent = greater(extent, part.end());
        for (int i = 0; i < part.ancestor_count; ++i)
            first = lesser(first, part.ancestors[i]), extent = greater(extent, part.ancestors[i] + 1);
    }
    first = lesser(first, earliest) / kSpan * kSpan;
    size_t width = job.value_stride, stride = round_up(extent - first, kSpan) + kLanes;
    float *queries = scratch, *scores = queries + count * width, *spare = scores + count * stride;
    ChunkResult result(floats, count, width);

    for (int query = 0; query < count; ++query) {
        int row = task.begin + query / group;
        rotate(job, row, task.first_head + query % group, job.query_norm, query_scale(job, job.rows[row]), queries + query * width);
    }
    score(cache, queries, count, first, extent, scores, stride);
    for (int query = 0; query < count; ++query) {
        result.peaks[query] = first_peak(job, task.first_head + query % group);
        result.totals[query] = weigh(part_of(query), first, result.peaks[query], scores + query * stride, spare);
    }

    __builtin_memset(result.sums, 0, count * width * sizeof(float));
    add_values(cache, earliest, shared, scores + (earliest - first), stride, count, result.sums);
    for (int query = 0; query < count; query += group) {
        PathPart part = part_of(query);
        float *weights = scores + query * stride, *sum = result.sums + query * width;
        add_values(cache, shared, part.prefix, weights + (shared - first), stride, group, sum);
        for (int i = 0; i < part.ancestor_count; ++i)
            add_values(cache, part.ancestors[i], part.ancestors[i] + 1, weights + (part.prefix + i - first), stride, group, sum);
    }
}

void attend_chunk(const AttentionJob& job, const AttentionTask& task, int chunk, float* floats, float* scratch) {
    (job.layout.quantized ? attend_chunk_as<int8_t> : attend_chunk_as<uint16_t>)(job, task, chunk, floats, scratch);
}

// Adds a chunk's result to that of the chunks before it. A chunk of which a query sees nothing leaves it as it is.
void merge(const ChunkResult<const float>& chunk, const ChunkResult<float>& whole, int count, size_t width) {
    for (int query = 0; query < count; ++query) {
        if (chunk.totals[query] == 0) continue;
        float peak = greater(whole.peaks[query], chunk.peaks[query]);
        Floats kept = exp(splat(whole.peaks[query] - peak)), added = exp(splat(chunk.peaks[query] - peak));
        whole.peaks[query] = peak;
        whole.totals[query] = whole.totals[query] * kept[0] + chunk.totals[query] * added[0];
        for (size_t at = query * width; at < (query + 1) * width; at += kLanes)
            store(whole.sums + at, fma(load(chunk.sums + at), added, load(whole.sums + at) * kept));
    }
}

void attend(const AttentionJob& job, const AttentionTask& task, const float* results, float* scratch) {
    int count = (task.end - task.begin) * task.group;
    size_t width = job.value_stride, size = chunk_result_size(count, width);
    auto head_of = [&](int query) { return task.first_head + query % task.group; };
    ChunkResult whole(scratch, count, width);
    __builtin_memset(scratch, 0, size * sizeof(float));
    for (int query = 0; query < count; ++query) whole.peaks[query] = first_peak(job, head_of(query));

    for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) {
        if (!results) attend_chunk(job, task, chunk, scratch + size, scratch + 2 * size);
        merge({results ? results + (chunk - task.first_chunk) * size : scratch + size, count, width}, whole, count, width);
    }

    for (int query = 0; query < count; ++query) {
        float* out = job.output + (task.begin + query / task.group) * job.output_stride + head_of(query) * job.head_dim;
        float factor = 1 / (whole.totals[query] + exp(splat(sink_of(job, head_of(query)) - whole.peaks[query]))[0]);
        for (int i = 0; i < job.head_dim; ++i) out[i] = whole.sums[query * width + i] * factor;
    }
}

}  // namespace
}  // namespace foredraft
