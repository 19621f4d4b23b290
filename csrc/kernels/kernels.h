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

// A matrix is a run of panels, each holding kPanel output columns. A panel is a run of blocks of kBlock inputs.
//   f32, f16  [input][column]
//   bf16      [input][column % 16][column / 16], so that a shift and a mask widen both halves of the panel
//   int8      per group: [input / 4][column][input % 4], then the columns' fp16 scales
//   int4      per group: [input / 8][column][input % 4], each byte with an input in its low half and the fourth
//             after it in its high half, both plus 8; then the scales
// A quantised panel starts with an fp32 factor for each column, which keeps its scales within fp16's range.
// A gated matrix keeps gate columns in the low half of each panel and their up columns in the high half.
enum class Format { bf16, f16, f32, int8, int4 };

constexpr int kPackingVersion = 2;  // of the layouts and the quantiser, since packed weights are cached on disk

constexpr int kPanel = 32;
constexpr int kHalfPanel = kPanel / 2;
constexpr int kBlock = 64;
constexpr int kGroup = 32;                               // inputs that share a scale
constexpr int kMaxLinearRows = 128;                      // of one LinearJob
constexpr int kPrefetchDistance = 8192;
constexpr int kPrefetchSlack = 32768;                    // how far past a matrix a prefetch may point

static constexpr bool is_quantized(Format format) { return format == Format::int8 || format == Format::int4; }
static constexpr int factor_bytes(Format format) { return is_quantized(format) ? 4 * kPanel : 0; }

// Of one quantised group of one panel: its values alone, and with its scales.
static constexpr int value_bytes(Format format) { return kPanel * kGroup / (format == Format::int4 ? 2 : 1); }
static constexpr int group_bytes(Format format) { return value_bytes(format) + 2 * kPanel; }

static constexpr int block_bytes(Format format) {
    if (is_quantized(format)) return kBlock / kGroup * group_bytes(format);
    return kBlock * kPanel * (format == Format::f32 ? 4 : 2);
}

static constexpr size_t panel_bytes(Format format, size_t blocks) {
    return factor_bytes(format) + blocks * block_bytes(format);
}

struct LinearJob {
    Format format;
    int rows, inputs, blocks;
    const float* input;  // [rows][input_stride]
    size_t input_stride;
    const float* norm;  // [inputs] RMSNorm weights applied to the input, or null
    float eps;
    void* staged;  // scratch for the normalised input, [blocks][rows][kBlock] floats or smaller
    const char* weights;
    const float* bias;  // [panels][kPanel], or null
    bool gated;
    const float* residual;  // added to the output and laid out like it, or null
    float* output;          // [rows][output_stride], with room for whole panels
    size_t output_stride;
};

// ---- Attention -----------------------------------------------------------------------------------------------

// One head of one page is its keys as fp16 [head_dim][kPage], then its values as fp16 [kPage][value_stride].
constexpr int kPage = 16;
constexpr int kValueAlign = 64;  // value_stride is head_dim rounded up to this

// A row writes its key and value to `slot` of its sequence, and sees slots [0, prefix) followed by `tail`.
struct AttentionRow {
    const int32_t* table;  // the sequence's page ids
    const int32_t* tail;
    int slot, prefix, tail_length;
    int extent;  // above every slot that the row sees, and no less than their number
};

struct AttentionJob {
    int heads, kv_heads, head_dim, value_stride;
    const AttentionRow* rows;
    const float* qkv;  // [rows][qkv_stride]: query heads, key heads, value heads
    size_t qkv_stride;
    const float* rope_table;  // [rows][rope_stride]: head_dim / 2 cosines, then the sines
    size_t rope_stride;
    const float *query_norm, *key_norm;  // [head_dim] each, or null
    float eps;
    uint16_t* cache;  // this layer's [page][kv_head][head_size]
    size_t head_size;
    float* output;  // [rows][output_stride]
    size_t output_stride;
};

constexpr int kMaxHeadDim = 512;

// Floats of scratch that `attend` needs for this many (row, head) pairs.
static constexpr size_t attention_scratch(size_t queries, size_t extent, size_t value_stride) {
    return (queries + 1) * (extent + 2 * kValueAlign + 2 * value_stride);
}

// ---- Sampling ------------------------------------------------------------------------------------------------

// Ranks tokens by score = logit + temperature * Gumbel noise, where the noise is a hash of `key` and the token id.
struct RankJob {
    const float* logits;
    int vocabulary;
    float temperature;
    uint64_t key;
    float inverse_temperature;  // shares = softmax(score * inverse_temperature)
    int count;
    float* scratch;   // [vocabulary + kBlock]
    int32_t* tokens;  // [count], best first, the lowest id winning a tie
    float* shares;    // [count]
};

struct Kernels {
    const char* name;
    // From kGroup weights no larger than fp16's, to as many values and their fp16 scale.
    void (*quantize)(Format, const float* weights, int8_t* values, uint16_t* scale);
    // Every row is staged before any panel is multiplied.
    void (*stage)(const LinearJob&, int row);
    void (*multiply)(const LinearJob&, int panel);
    // Every row is stored before any attends. Rows [begin, end) belong to one sequence.
    void (*store)(const AttentionJob&, int begin, int end, int kv_head);
    void (*attend)(const AttentionJob&, int begin, int end, int kv_head, float* scratch);
    // Returns how many tokens it found: fewer than `count` if the others score -inf or NaN.
    int (*rank)(const RankJob&);
};

}  // namespace foredraft
