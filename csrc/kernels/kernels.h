// What every instruction set provides, and the memory layouts it works on.
//
// All kernels are row-invariant: a row's result is the same bits whatever other rows share the call, and however
// the work is split over threads. Each output is one vector lane summed in a fixed order, so tile shapes cannot
// change it. Kernels own no threads and allocate nothing; they trust their arguments, which Program checks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace foredraft {

// ---- Linear layers -------------------------------------------------------------------------------------------

// A matrix is a run of panels, each holding kPanel output columns. A panel is a header and then a run of blocks of
// kBlock inputs, whose layout each header in formats/ describes. A gated matrix keeps gate columns in the low half of
// each panel and their up columns in the high half.
constexpr int kPackingVersion = 5;  // of the layouts and the quantiser, since packed weights are cached on disk

constexpr int kPanel = 32;
constexpr int kHalfPanel = kPanel / 2;
constexpr int kBlock = 64;
constexpr int kGroup = 32;           // inputs that share a scale
constexpr int kMaxLinearRows = 128;  // of one LinearJob
constexpr int kStreams = 4;          // the most panels in one task
constexpr int kPrefetchDistance = 8192;
constexpr int kPrefetchSlack = 32768;  // how far past a matrix a prefetch may point

// How a gate g and a value u combine: activation(g) * u. gpt-oss's clamped SwiGLU also changes u; see functions.h.
enum class Activation { silu, gelu_tanh, sigmoid, clamped_swiglu };

struct LinearJob {
    int rows, inputs, blocks;
    const float* input;  // [rows][input_stride]
    size_t input_stride;
    const float* norm;  // [inputs] RMSNorm weights applied to the input, or null
    float eps;
    const float* balance;  // [inputs] factors applied to the input after that, or null
    void* staged;  // scratch for the normalised input, of at most blocks * rows * kBlock floats
    const char* weights;
    const float* bias;  // [panels][kPanel], or null
    bool gated;
    Activation activation;
    const float* residual;  // added to the output and laid out like it, or null
    float* output;          // [rows][output_stride], with room for whole panels
    size_t output_stride;
};

// One of the `count` tasks that share a job's `panels` panels evenly.
struct LinearTask {
    int index, count, panels;
};

struct Layout {
    const char* name;               // as safetensors or GGUF has it
    int file_weights, file_bytes;   // a file stores so many weights of a row in so many bytes
    int header_bytes, block_bytes;  // of a panel
    int staged_inputs, staged_bytes;  // the staged input is [pieces][rows], with so many inputs in so many bytes a piece
    int streamed_rows;                // a job with no more rows reads a task's panels in turns
    bool balanced = false;            // whether the panels are followed by a float factor for each input
};

// The kernels of one weight format. A row of the weights is a column of a panel.
struct Format {
    Layout layout;
    // Packs a row that is in this format, as a file stores it. It is null if no file does.
    void (*pack_row)(const char* source, int inputs, char* panel, int column);
    // Converts such a row to out[inputs]. It is null for a quantised format.
    void (*widen_row)(const char* source, int inputs, float* out);
    // Packs floats, which are padded with zeros to whole groups, and overwrites them. It is null without a quantiser.
    void (*quantize_row)(float* weights, int inputs, char* panel, int column);
    // Converts a packed row to out[inputs].
    void (*read_row)(const char* panel, int column, int inputs, float* out);
    // Every row is staged before any panel is multiplied.
    void (*stage)(const LinearJob&, int row);
    void (*multiply)(const LinearJob&, LinearTask);
};

// ---- Pointwise operations ------------------------------------------------------------------------------------

enum class Pointwise {
    scale,     // x * factor
    add,       // x + y
    silu,      // silu(x)
    gate,      // activation(y) * x
    gate_all,  // activation(y[0]) * x
    soft_cap,  // factor * tanh(x / factor)
    rms_norm,  // x / sqrt(mean(x ** 2) + factor) * y
    add_scaled,  // x + y * factor
};

// One row, or a part of one. `x` and `output` have room for whole panels.
struct PointwiseJob {
    Pointwise kind;
    int width;
    const float *x, *y;
    float factor;
    Activation activation;
    float* output;
};

// ---- Attention -----------------------------------------------------------------------------------------------

constexpr int kPage = 16;
constexpr int kValueAlign = 64;  // value_stride is head_dim rounded up to this

// In fp16, one head of one page is its keys [head_dim][kPage], then its values [kPage][value_stride]. As 8-bit codes, it is
// the keys [value_stride / 4][kPage][4] and the values [kPage / 4][value_stride][4], so that four terms of a sum lie together.
// The float scales of the keys and of the values follow, each [kPage].
struct HeadLayout {
    bool quantized;
    size_t values, scales, size;  // where each part starts, and where the head ends, in bytes
};

static constexpr HeadLayout head_layout(size_t head_dim, size_t value_stride, bool quantized) {
    size_t dimension = quantized ? kPage : 2 * kPage, values = (quantized ? value_stride : head_dim) * dimension;
    size_t end = values + value_stride * dimension;
    return {quantized, values, end, end + (quantized && head_dim ? 2 * kPage * sizeof(float) : 0)};
}

// A row writes its key and value to `slot` of its sequence, and sees slots [0, prefix) followed by `ancestors`.
struct AttentionRow {
    const int32_t* table;  // the sequence's page ids
    const int32_t* ancestors;  // the slots of a tree node's drafted ancestors, and its own
    int slot, prefix, ancestor_count;
    int extent;  // above every slot that the row sees, and no less than their number
    int position;
};

struct AttentionJob {
    int heads, kv_heads, head_dim, value_stride;
    const AttentionRow* rows;
    int window;        // a row sees only so many of the last slots of its path, or all of them with 0
    const float* qkv;  // [rows][qkv_stride]: query heads, then any key heads and value heads
    size_t qkv_stride;
    bool writes;     // whether it has those, to be put in the cache
    float* queries;  // scratch [rows][heads][value_stride], for the queries as the scores take them
    const float* rope_table;  // [rows][rope_stride]: rope_dim / 2 cosines, then the sines
    size_t rope_stride;
    int rope_dim;  // the leading dimensions of a head that rotate
    const float *query_norm, *key_norm, *value_norm;  // [head_dim] each, or null
    float eps;
    float scale;  // of the scores, which are also multiplied by 1 + growth * ln(1 + position / growth_period)
    float growth;
    int growth_period;
    const float* sinks;  // [heads] scores that join the softmax and have no value, or null
    char* cache;  // this layer's [page][kv_head][layout.size]
    HeadLayout layout;
    float* output;  // [rows][output_stride]
    size_t output_stride;
};

constexpr int kMaxHeadDim = 512;

// The index on a row's path at which its window begins.
static constexpr int window_start(const AttentionJob& job, const AttentionRow& row) {
    int length = row.prefix + row.ancestor_count;
    return job.window && length > job.window ? length - job.window : 0;
}

// A row's path is cut into chunks of this many slots. Each chunk has a softmax of its own, and the results are merged in
// order. So the scores stay in a core's cache, and the chunks of one row can go to different threads.
constexpr int kChunkSlots = 512;

// Rows [begin, end) of one sequence, and `group` query heads that share one key-value head. A query is one head of one row.
struct AttentionTask {
    int begin, end;
    int first_head, group;
    int first_chunk, end_chunk;  // the rows see nothing outside these
};

// Floats of one chunk's result: each query's weighted sum of values, then their largest scores, then their total weights.
static constexpr size_t chunk_result_size(size_t queries, size_t value_stride) {
    return (queries * (value_stride + 2) + kValueAlign - 1) / kValueAlign * kValueAlign;
}

// Floats of scratch that a task needs. A chunk that holds tree nodes scores every slot in which they may lie.
static constexpr size_t attention_scratch(size_t queries, size_t extent, size_t value_stride) {
    return 2 * chunk_result_size(queries, value_stride) + (queries + 1) * (extent + 2 * kValueAlign + value_stride);
}

// ---- Recurrent layers ----------------------------------------------------------------------------------------

// A recurrent layer keeps each token's inputs in a slot, as attention keeps keys and values. A row's result is a
// function of the records along its path, so draft tokens change nothing but their own slots.
struct Records {
    float* data;  // [page][kPage][width]
    size_t width;
};

constexpr int kMaxTaps = 8;

// LFM2's gated convolution: output = C * conv(B * u). A record is B * u.
struct ShortConvJob {
    int width, taps;
    const AttentionRow* rows;
    const float* input;  // [rows][input_stride]: B, C, u
    size_t input_stride;
    const float* kernel;  // [taps + 1][width]: the oldest tap first, and the bias last
    Records records;
    float* output;  // [rows][output_stride], with room for whole panels
    size_t output_stride;
};

// One token of a scan, which takes a state `from` one place and leaves the next state in another. A place is the id of
// a stored state, or else ~level for a level of the scratch. Level 0 starts as zeros.
struct ScanStep {
    int row, depth;  // the token is the one at `depth` on this row's path
    bool is_row;     // whether it is the row's own token, so that it has an output
    bool is_leaf;    // whether no step needs its state, so that `to` is not written
    int from, to;
};

// Gated DeltaNet. A record is the token's queries, keys and values before the convolution, and then its b and a.
struct DeltaJob {
    int key_heads, value_heads, key_dim, value_dim, taps;
    bool tiled;  // whether value head h uses key head h % key_heads, and not h / (value_heads / key_heads)
    const AttentionRow* rows;
    const float* gates;  // [rows][gate_stride]: z for each value head
    size_t gate_stride;
    const float* kernel;           // [taps][channels]: the oldest tap first
    const float *rates, *dt_bias;  // [value_heads] each: the decay is exp(-rate * softplus(a + dt_bias))
    const float* norm;             // [value_dim]
    float eps;
    Records records;
    float* states;  // [state][value_heads][key_dim * value_dim rounded up to kValueAlign], in the kernel's own order
    float* output;  // [rows][output_stride]
    size_t output_stride;
};

// Floats of scratch that `scan` needs.
static constexpr size_t scan_scratch(size_t steps, size_t levels, size_t key_dim, size_t value_dim) {
    return steps * (2 * key_dim + value_dim + 4 * kValueAlign) + levels * key_dim * kValueAlign;
}

// ---- Sampling ------------------------------------------------------------------------------------------------

// Ranks tokens by score = logit + temperature * Gumbel noise, where the noise is a hash of `key` and the token id.
struct RankJob {
    const float* logits;
    int vocabulary;
    float temperature;
    uint64_t key;
    float inverse_temperature;  // probs = softmax(score * inverse_temperature)
    int count;
    float* scratch;   // [vocabulary + kBlock]
    int32_t* tokens;  // [count], best first, the lowest id winning a tie
    float* probs;     // [count]
};

struct Kernels {
    const char* name;
    const Format* formats;
    int format_count;
    void (*pointwise)(const PointwiseJob&);
    // Every row's queries, keys and values are put in place before any attends. Rows [begin, end) belong to one sequence.
    void (*prepare)(const AttentionJob&, int begin, int end, int kv_head);
    void (*attend_chunk)(const AttentionJob&, const AttentionTask&, int chunk, float* result, float* scratch);
    // `results` holds those of the task's chunks, one after another. If it is null, they are computed here.
    void (*attend)(const AttentionJob&, const AttentionTask&, const float* results, float* scratch);
    // For these two, every row's record is written beforehand.
    void (*short_conv)(const ShortConvJob&, int row);
    void (*scan)(const DeltaJob&, const ScanStep* steps, int count, int value_head, float* scratch);
    // Returns how many tokens it found: fewer than `count` if the others score -inf or NaN.
    int (*rank)(const RankJob&);
};

}  // namespace foredraft
