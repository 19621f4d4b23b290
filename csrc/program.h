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

namespace foredraft {

// Which rows a value has: any of these, in this order. Auxiliary rows are a pass's second set (see rows.py).
enum Group { kRows = 1, kOutputs = 2, kAuxRows = 4, kAuxOutputs = 8 };

// Recording checks shapes and running checks indices, so the kernels need check nothing.
// Each operation returns the id of a value: fp32 [rows][width].
class Program {
public:
    explicit Program(std::shared_ptr<KVStore> cache) : cache_(std::move(cache)) {}

    int embed(std::shared_ptr<Matrix> table, bool aux_rows);
    int input_embeds(int width, bool aux_rows);
    int rope_table(std::vector<float> frequencies, bool aux_rows);
    int rms_norm(int input, std::vector<float> norm, float eps);
    int silu(int input);
    int scale(int input, float factor);
    int add(int first, int second);
    // A causal convolution along rows, whose kernel[taps][width] each row shifts by its offsets[taps][groups].
    int convolve(int input, int offsets, std::vector<float> kernel);
    // An empty norm means none.
    int linear(int input, std::shared_ptr<Matrix> matrix, std::vector<float> norm, float eps,
               std::optional<int> residual, Activation activation);
    int attention(int qkv, int rope_table, int layer, std::vector<float> query_norm, std::vector<float> key_norm,
                  float eps, float scale);
    // Writes keys and values to the cache as `attention` does, and has no value.
    void write_kv(int keys_values, int rope_table, int layer, std::vector<float> key_norm, float eps);
    // Keeps the rows named in Rows::outputs.
    int gather_output_rows(int input);
    int concat(std::vector<int> inputs);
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
    struct RowSet {
        const Rows& rows;
        std::vector<AttentionRow> attention;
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
    int record_attention(int heads, int qkv, int rope_table, int layer, std::vector<float> query_norm,
                         std::vector<float> key_norm, float eps, float scale);
    void run_attention(Device& device, int rows, const AttentionJob& job);

    std::shared_ptr<KVStore> cache_;
    std::mutex busy_;
    std::vector<Value> values_;  // values_[i] is the output of operations_[i]
    std::vector<Operation> operations_;
    std::vector<int> kept_;
    std::vector<Buffer> buffers_;
    Buffer staged_, scratch_;
};

}  // namespace foredraft
