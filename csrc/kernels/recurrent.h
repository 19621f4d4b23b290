// Layers that carry a state from token to token: LFM2's short convolution, and gated DeltaNet (arXiv 2412.06464).
//
// Every token is computed by the same arithmetic, whether it belongs to a prompt, is a draft, or is being replayed from
// its record. A row therefore gets the bits that it would get as a plain decoding step.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace foredraft {
namespace {

// The records that a convolution reads for one token, the oldest first. Those before the text's start are null.
struct History {
    const float* records[kMaxTaps];
    int taps;

    History(const Records& all, const AttentionRow& row, int depth, int taps) : taps(taps) {
        for (int tap = 0; tap < taps; ++tap) {
            int index = depth - (taps - 1 - tap), slot = index < row.prefix ? index : row.ancestors[index - row.prefix];
            records[tap] = index < 0 ? nullptr : all.data + (size_t(row.table[slot / kPage]) * kPage + slot % kPage) * all.width;
        }
    }

    const float* newest() const { return records[taps - 1]; }

    // The convolution of the channels from `at` on. Those from `end` on give zero. `kernel` is [taps][channels].
    INLINE Floats convolve(const float* kernel, size_t channels, int at, int end) const {
        Floats sum{};
        for (int tap = 0; tap < taps; ++tap)
            if (records[tap]) sum = fma(load_within(records[tap], at, end), load_within(kernel + tap * channels, at, end), sum);
        return sum;
    }
};

void short_conv(const ShortConvJob& job, int index) {
    const AttentionRow& row = job.rows[index];
    History history(job.records, row, row.prefix + row.ancestor_count - 1, job.taps);
    const float *gate = job.input + index * job.input_stride + job.width, *bias = job.kernel + size_t(job.taps) * job.width;
    for (int at = 0; at < job.width; at += kLanes) {
        Floats filtered = history.convolve(job.kernel, job.width, at, job.width) + load_within(bias, at, job.width);
        store(job.output + index * job.output_stride + at, filtered * load_within(gate, at, job.width));
    }
}

// The columns of a head's state S [key_dim][value_dim] do not depend on each other. So the state is kept as strips
// [key_dim][kStateStrip], and one strip stays in the first-level cache while all the tokens pass by.
constexpr int kStateVectors = 4, kStateStrip = kStateVectors * kLanes;
static_assert(kValueAlign % kStateStrip == 0);

// What one head needs of one token. These lie in the scratch, one after another.
struct DeltaToken {
    float *query, *key;  // [key_dim] each, of unit length; the query is also divided by sqrt(key_dim)
    float* value;        // [value_dim], and then the output
    float &decay, &strength, &key_dot_query;

    static size_t size(const DeltaJob& job) { return 2 * round_up(job.key_dim, kLanes) + round_up(job.value_dim, kStateStrip) + kLanes; }

    DeltaToken(const DeltaJob& job, float* place)
        : query(place + kLanes), key(query + round_up(job.key_dim, kLanes)), value(key + round_up(job.key_dim, kLanes)),
          decay(place[0]), strength(place[1]), key_dot_query(place[2]) {}
};

INLINE float dot(const float* a, const float* b, int size) {
    Floats sum{};
    for (int at = 0; at < size; at += kLanes) sum = fma(load(a + at), load(b + at), sum);
    return sum_lanes(sum);
}

// log(1 + e^x) = max(x, 0) + log(1 + e^-|x|). A series serves where adding the 1 would round the rest away.
INLINE float softplus(float x) {
    Floats rest = exp(splat(-__builtin_fabsf(x)));
    Floats series = rest * polynomial(rest, 1.0f, -1.0f / 2, 1.0f / 3, -1.0f / 4, 1.0f / 5);
    return greater(x, 0.0f) + (rest[0] < 0.05f ? series : log(1.0f + rest))[0];
}

// Where one head's inputs lie in a record.
struct DeltaHead {
    int query, key, value, channels, b, a;

    DeltaHead(const DeltaJob& job, int head) {
        int keys = job.key_heads * job.key_dim;
        query = (job.tiled ? head % job.key_heads : head / (job.value_heads / job.key_heads)) * job.key_dim;
        key = keys + query;
        value = 2 * keys + head * job.value_dim;
        channels = 2 * keys + job.value_heads * job.value_dim;
        b = channels + head;
        a = b + job.value_heads;
    }
};

void prefetch_record(const DeltaJob& job, const DeltaHead& places, const ScanStep& step) {
    const float* record = History(job.records, job.rows[step.row], step.depth, 1).newest();
    for (int at = 0; at < job.key_dim; at += 16) __builtin_prefetch(record + places.query + at), __builtin_prefetch(record + places.key + at);
    for (int at = 0; at < job.value_dim; at += 16) __builtin_prefetch(record + places.value + at);
    __builtin_prefetch(record + places.b), __builtin_prefetch(record + places.a);
}

void prepare_token(const DeltaJob& job, int head, const DeltaHead& places, const ScanStep& step, const DeltaToken& token) {
    History history(job.records, job.rows[step.row], step.depth, job.taps);
    auto filter = [&](int first, int size, int padded, float* out) {
        for (int at = 0; at < padded; at += kLanes)
            store(out + at, silu(history.convolve(job.kernel, places.channels, first + at, first + size)));
    };
    auto unit = [&](int first, float scale, float* out) {
        filter(first, job.key_dim, job.key_dim, out);
        float factor = scale / __builtin_sqrtf(dot(out, out, job.key_dim) + 1e-6f);
        for (int at = 0; at < job.key_dim; at += kLanes) store(out + at, load(out + at) * factor);
    };
    unit(places.key, 1, token.key);
    filter(places.value, job.value_dim, round_up(job.value_dim, kStateStrip), token.value);
    token.strength = sigmoid(splat(history.newest()[places.b]))[0];
    token.decay = exp(splat(-job.rates[head] * softplus(history.newest()[places.a] + job.dt_bias[head])))[0];
    if (!step.is_row) return;
    unit(places.query, 1 / __builtin_sqrtf(float(job.key_dim)), token.query);
    token.key_dot_query = dot(token.key, token.query, job.key_dim);
}

// With S the state before the token: e = strength (v - decay Sᵀk), and the next state is decay S + k eᵀ. Its product
// with the query is decay Sᵀq + (k·q) e, so a leaf of a tree only reads the state.
template <bool IsRow> INLINE void advance(const DeltaToken& token, int key_dim, int column, const float* from, float* to) {
    Floats recalled[kStateVectors] = {}, read[kStateVectors] = {}, error[kStateVectors];
    for (int i = 0; i < key_dim; ++i)
        UNROLLED for (int v = 0; v < kStateVectors; ++v) {
            Floats state = load(from + i * kStateStrip + v * kLanes);
            recalled[v] = fma(splat(token.key[i]), state, recalled[v]);
            if (IsRow) read[v] = fma(splat(token.query[i]), state, read[v]);
        }
    Floats decay = splat(token.decay);
    UNROLLED for (int v = 0; v < kStateVectors; ++v) {
        float* value = token.value + column + v * kLanes;
        error[v] = (load(value) - decay * recalled[v]) * token.strength;
        if (IsRow) store(value, fma(splat(token.key_dot_query), error[v], decay * read[v]));
    }
    if (!to) return;
    for (int i = 0; i < key_dim; ++i) {
        Floats key = splat(token.key[i]);
        UNROLLED for (int v = 0; v < kStateVectors; ++v) {
            int at = i * kStateStrip + v * kLanes;
            store(to + at, fma(key, error[v], decay * load(from + at)));
        }
    }
}

void write_output(const DeltaJob& job, int head, int row, float* values) {
    const float* gates = job.gates + row * job.gate_stride + head * job.value_dim;
    float factor = inverse_rms(values, job.value_dim, job.eps);
    for (int at = 0; at < job.value_dim; at += kLanes) {
        Floats normed = load(values + at) * factor * load_within(job.norm, at, job.value_dim);
        store(values + at, normed * silu(load_within(gates, at, job.value_dim)));
    }
    __builtin_memcpy(job.output + row * job.output_stride + head * job.value_dim, values, job.value_dim * sizeof(float));
}

void scan(const DeltaJob& job, const ScanStep* steps, int count, int head, float* scratch) {
    constexpr int kAhead = 2;
    DeltaHead places(job, head);
    auto token = [&](int step) { return DeltaToken(job, scratch + step * DeltaToken::size(job)); };
    for (int step = -kAhead; step < count; ++step) {
        if (step + kAhead < count) prefetch_record(job, places, steps[step + kAhead]);
        if (step >= 0) prepare_token(job, head, places, steps[step], token(step));
    }

    float* levels = scratch + count * DeltaToken::size(job);
    size_t strip_size = size_t(job.key_dim) * kStateStrip, head_size = size_t(job.key_dim) * round_up(job.value_dim, kValueAlign);
    for (int column = 0; column < job.value_dim; column += kStateStrip) {
        auto strip = [&](int place) {
            if (place < 0) return levels + ~place * strip_size;
            return job.states + (size_t(place) * job.value_heads + head) * head_size + size_t(column) * job.key_dim;
        };
        if (steps[0].from < 0) __builtin_memset(levels, 0, strip_size * sizeof(float));
        for (int index = 0; index < count; ++index) {
            const ScanStep& step = steps[index];
            float* to = step.is_leaf ? nullptr : strip(step.to);
            if (step.is_row) advance<true>(token(index), job.key_dim, column, strip(step.from), to);
            else advance<false>(token(index), job.key_dim, column, strip(step.from), to);
        }
    }

    for (int step = 0; step < count; ++step)
        if (steps[step].is_row) write_output(job, head, steps[step].row, token(step).value);
}

}  // namespace
}  // namespace foredraft
