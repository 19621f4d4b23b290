// Paged tree attention. The rows of a sequence read its keys and its shared values once, together.
//
// A row must get the bits that it would get as a plain decoding step. A score is one lane's sum over the head, so
// it does not matter in which slot its key lies. Each row's scores are then put in the order of its own path, and
// the softmax, the sum of values and the merging of chunks all run in that order. Slots before a row's window get a
// weight of zero, which changes no sum.
#pragma once

#include "attention_codes.h"
#include "attention_floats.h"
#include "functions.h"
#include "kernels.h"

namespace foredraft {
namespace {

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

INLINE float query_scale(const AttentionJob& job, const AttentionRow& row) {
    if (job.growth == 0) return job.scale;
    return job.scale * (1 + job.growth * log(splat(1 + float(greater(0, row.position) / job.growth_period)))[0]);
}

INLINE float* query_at(const AttentionJob& job, int row, int head) { return job.queries + (size_t(row) * job.heads + head) * job.value_stride; }

template <class Cache> void prepare_rows_as(const AttentionJob& job, int begin, int end, int kv_head) {
    Cache cache{{job, job.rows[begin].table, kv_head}};
    int group = job.heads / job.kv_heads;
    for (int row = begin; row < end; ++row) {
        for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
            rotate(job, row, head, job.query_norm, query_scale(job, job.rows[row]), query_at(job, row, head));
            prepare_query(cache, query_at(job, row, head));
        }
        if (!job.writes) continue;
        float head[kMaxHeadDim];
        rotate(job, row, job.heads + kv_head, job.key_norm, 1, head);
        cache.write_key(job.rows[row].slot, head);
        cache.write_value(job.rows[row].slot, normalized(job, row, job.heads + job.kv_heads + kv_head, job.value_norm, head));
    }
}

void prepare_rows(const AttentionJob& job, int begin, int end, int kv_head) {
    (job.layout.quantized ? prepare_rows_as<CodeCache> : prepare_rows_as<HalfCache>)(job, begin, end, kv_head);
}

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
        Floats weights = exp_of_negative(load(scores + at) - shift);
        store(scores + at, weights);
        total += weights;
    }
    return sum_lanes(total);
}

INLINE float sink_of(const AttentionJob& job, int head) { return job.sinks ? job.sinks[head] : -kInfinity; }

// The peak before any score is seen. It is finite, so that scores of -inf get a weight of zero.
INLINE float first_peak(const AttentionJob& job, int head) { return greater(sink_of(job, head), -__FLT_MAX__); }

template <class Cache>
void attend_chunk_as(const AttentionJob& job, const AttentionTask& task, int index, float* floats, float* scratch) {
    Cache cache{{job, job.rows[task.begin].table, task.first_head / (job.heads / job.kv_heads)}};
    int group = task.group, count = (task.end - task.begin) * group;
    size_t width = job.value_stride;
    Chunk chunk(job, task, index, scratch + count * width);
    float *queries = scratch, *spare = chunk.at(count, chunk.first);
    ChunkResult result(floats, count, width);

    for (int row = task.begin; row < task.end; ++row)
        __builtin_memcpy(queries + (row - task.begin) * group * width, query_at(job, row, task.first_head), group * width * sizeof(float));
    score(cache, chunk, queries);
    for (int query = 0; query < count; ++query) {
        result.peaks[query] = first_peak(job, task.first_head + query % group);
        result.totals[query] = weigh(chunk.part_of(query), chunk.first, result.peaks[query], chunk.at(query, chunk.first), spare);
    }
    __builtin_memset(result.sums, 0, count * width * sizeof(float));
    add_values(cache, chunk, result.sums);
}

void attend_chunk(const AttentionJob& job, const AttentionTask& task, int chunk, float* floats, float* scratch) {
    (job.layout.quantized ? attend_chunk_as<CodeCache> : attend_chunk_as<HalfCache>)(job, task, chunk, floats, scratch);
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

    if (job.layout.quantized) hadamard<kValueAlign>(whole.sums, int(count * width));  // which undoes that of the values
    for (int query = 0; query < count; ++query) {
        float* out = job.output + (task.begin + query / task.group) * job.output_stride + head_of(query) * job.head_dim;
        float factor = 1 / (whole.totals[query] + exp(splat(sink_of(job, head_of(query)) - whole.peaks[query]))[0]);
        for (int i = 0; i < job.head_dim; ++i) out[i] = whole.sums[query * width + i] * factor;
    }
}

}  // namespace
}  // namespace foredraft
