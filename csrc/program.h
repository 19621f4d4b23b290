// A model's operations, recorded once and then replayed for each pass in a single call.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kv_store.h"
#include "matrix.h"
#include "rows.h"
#include "scan_plan.h"

namespace foredraft {

// Which rows a value has: any of these, in this order. Auxiliary rows are a pass's second set (see rows.py).
enum Group { kRows = 1, kOutputs = 2, kAuxRows = 4, kAuxOutputs = 8 };

// The parts of an attention layer beside its inputs. An empty vector means that the layer has no such part.
struct AttentionSettings {
    std::vector<float> query_norm, key_norm, value_norm, sinks;
    float eps = 0, scale = 1, growth = 0;
    int growth_period = 1;
    bool writes = true;  // if not, the input holds only queries, and another layer has written the cache
};

// How the router's logits choose and weigh the experts of a mixture.
struct Routing {
    int top_k = 1;
    bool renormalize = true;    // whether the softmax is over the chosen experts, and not over all
    std::vector<float> scales;  // one for each expert, or none
};

// The parts of a gated DeltaNet layer; see DeltaJob.
struct DeltaSettings {
    int key_heads = 0;
    bool tiled = false;
    std::vector<float> kernel, rates, dt_bias, norm;
    float eps = 0;
};

// Recording checks shapes and running checks indices, so the kernels need check nothing.
// Each operation returns the id of a value: fp32 [rows][width]. Those that compute are defined in ops/.
class Program {
public:
    explicit Program(std::shared_ptr<KVStore> cache) : cache_(std::move(cache)) {}

    int embed(std::shared_ptr<Matrix> table, bool aux_rows);
    int input_embeds(int width, bool aux_rows);
    int rope_table(std::vector<float> frequencies, float factor, bool aux_rows);
    int rms_norm(int input, std::vector<float> norm, float eps);
    int silu(int input);
    int scale(int input, float factor);
    int add(int first, int second);
    int soft_cap(int input, float cap);
    // activation(gates) * input. The gates have the input's width, or a width of 1.
    int gate(int input, int gates, Activation activation);
    // A causal convolution along rows, whose kernel[taps][width] each row shifts by its offsets[taps][groups].
    int convolve(int input, int offsets, std::vector<float> kernel);
    // An empty norm means none.
    int linear(int input, std::shared_ptr<Matrix> matrix, std::vector<float> norm, float eps,
               std::optional<int> residual, Activation activation);
    // Only the panels that Rows::blocks lists, side by side. There is room for `most`, and the rest is undefined.
    int linear_blocks(int input, std::shared_ptr<Matrix> matrix, int most);
    // A mixture of experts. Each matrix holds the outputs of every expert, one expert after another.
    int experts(int input, int router_logits, std::shared_ptr<Matrix> gate_up, std::shared_ptr<Matrix> down,
                std::vector<float> norm, float eps, Activation activation, Routing routing);
    int attention(int qkv, int rope_table, int layer, AttentionSettings settings);
    // Writes keys and values to the cache as `attention` does, and has no value.
    void write_kv(int keys_values, int rope_table, int layer, std::vector<float> key_norm, float eps);
    // See ShortConvJob for the input and the kernel.
    int short_conv(int input, int layer, std::vector<float> kernel);
    // `mixed` holds the queries, keys, values and z, and `controls` holds b and then a.
    int gated_delta(int mixed, int controls, int layer, DeltaSettings settings);
    // Keeps the rows named in Rows::outputs.
    int gather_output_rows(int input);
    int concat(std::vector<int> inputs);
    int columns(int input, int first, int width);
    // A value of ordinary rows above one of auxiliary rows, and one of those parts again.
    int stack(int first, int aux_rows);
    int unstack(int input, bool aux_rows);
    // Makes a value the next result. Returns its width and its groups.
    std::pair<int, int> keep(int input);

    // Fills each result[rows][width] on any device's threads. `poll` is called between operations, and may throw to
    // abandon the pass.
    void run(Device& device, const Rows& rows, const Rows& aux_rows, const std::vector<std::span<float>>& results,
             const std::function<void()>& poll);

private:
    static constexpr int kMaxWidth = 1 << 22;
    static constexpr int kTaskWidth = 2048;  // a row of logits is shared among the threads in pieces of this width

    struct RowSet {
        const Rows& rows;
        std::vector<AttentionRow> paged, transient;  // the same rows, with each of their two kinds of table
        std::vector<AttentionRow> causal;            // `transient` as the recurrent layers see it
        mutable std::optional<ScanPlan> scan;        // made by the first layer that needs it
    };

    struct Pass {
        Device& device;
        RowSet first, aux_rows;
        const std::vector<std::span<float>>& results;

        const RowSet& set(int group) const { return group >= kAuxRows ? aux_rows : first; }
        int count(int groups) const;
    };

    struct Value {
        int width;
        int groups;
        size_t last_use = 0;    // the last operation that reads it
        float* data = nullptr;  // during a pass

        size_t stride() const { return align_up(width, kPanel); }
        float* row(size_t index) const { return data + index * stride(); }
        int rows(const Pass& pass) const { return pass.count(groups); }
    };

    using Operation = std::function<void(const Pass&, const Value& output)>;

    const Value& checked(int id) const;
    int record(Value output, const std::vector<int>& inputs, Operation operation);
    int record_pointwise(Pointwise kind, int x, std::optional<int> y, float factor, Activation activation = {},
                         std::vector<float> weights = {});
    int record_attention(int heads, int qkv, int rope_table, int layer, AttentionSettings settings);
    void run_attention(Device& device, int rows, const AttentionJob& job);

    std::shared_ptr<KVStore> cache_;
    std::mutex busy_;
    std::vector<Value> values_;  // values_[i] is the output of operations_[i]
    std::vector<Operation> operations_;
    std::vector<int> kept_;
    std::vector<Buffer> buffers_;
    Buffer staged_, scratch_;
};

inline const float* or_null(const std::vector<float>& values) { return values.empty() ? nullptr : values.data(); }

}  // namespace foredraft
