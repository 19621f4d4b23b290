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
constexpr int kPackingVersion = 2;  // of the layouts and the quantiser, since packed weights are cached on disk

constexpr int kPanel = 32;
constexpr int kHalfPanel = kPanel / 2;
constexpr int kBlock = 64;
constexpr int kGroup = 32;           // inputs that share a scale
constexpr int kMaxLinearRows = 128;  // of one LinearJob
constexpr int kPrefetchDistance = 8192;
constexpr int kPrefetchSlack = 32768;  // how far past a matrix a prefetch may point

// What a gated matrix applies to its gate.
enum class Activation { silu, gelu_tanh };

struct LinearJob {
    int rows, inputs, blocks;
    const float* input;  // [rows][input_stride]
    size_t input_stride;
    const float* norm;  // [inputs] RMSNorm weights applied to the input, or null
    float eps;
    void* staged;  // scratch for the normalised input, [blocks][rows][kBlock] floats or smaller
    const char* weights;
    const float* bias;  // [panels][kPanel], or null
    bool gated;
    Activation activation;
    const float* residual;  // added to the output and laid out like it, or null
    float* output;          // [rows][output_stride], with room for whole panels
    size_t output_stride;
};

struct Layout {
    const char* name;               // as safetensors or GGUF has it
    int file_weights, file_bytes;   // a file stores so many weights of a row in so many bytes
    int header_bytes, block_bytes;  // of a panel
};

// The kernels of one weight format. A row of the weights is a column of a panel.
struct Format {
    Layout layout;
    // Packs a row that is in this format, as a file stores it.
    void (*pack_row)(const char* source, int inputs, char* panel, int column);
    // Converts such a row to out[inputs]. It is null for a quantised format.
    void (*widen_row)(const char* source, int inputs, float* out);
    // Packs floats, which are padded with zeros to whole groups, and overwrites them. It is null for a float format.
    void (*quantize_row)(float* weights, int inputs, char* panel, int column);
    // Converts a packed row to out[inputs].
    void (*read_row)(const char* panel, int column, int inputs, float* out);
    // Every row is staged before any panel is multiplied.
    void (*stage)(const LinearJob&, int row);
    void (*multiply)(const LinearJob&, int panel);
};

// ---- Attention -----------------------------------------------------------------------------------------------

// One head of one page is its keys as fp16 [head_dim][kPage], then its values as fp16 [kPage][value_stride].
constexpr int kPage = 16;
constexpr int kValueAlign = 64;  // value_stride is head_dim rounded up to this

// A row writes its key and value to `slot` of its sequence, and sees slots [0, prefix) followed by `ancestors`.
struct AttentionRow {
    const int32_t* table;  // the sequence's page ids
    const int32_t* ancestors;  // the slots of a tree node's drafted ancestors, and its own
    int slot, prefix, ancestor_count;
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
    float scale;      // of the scores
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
    // Every row is stored before any attends. Rows [begin, end) belong to one sequence.
    void (*store)(const AttentionJob&, int begin, int end, int kv_head);
    void (*attend)(const AttentionJob&, int begin, int end, int kv_head, float* scratch);
    // Returns how many tokens it found: fewer than `count` if the others score -inf or NaN.
    int (*rank)(const RankJob&);
};

}  // namespace foredraft
