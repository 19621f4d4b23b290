#include "program.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "check.h"

namespace foredraft {

constexpr int kMaxWidth = 1 << 22;
constexpr int kQueriesPerTask = 48;
constexpr int kParallelStaging = 16384;  // below this many floats, waking the threads costs more than it saves

static const float* or_null(const std::vector<float>& values) { return values.empty() ? nullptr : values.data(); }

static void run_linear(Device& device, const LinearJob& job, int panels) {
    auto stage = [&](int row, int) { device.kernels.stage(job, row); };
    if (job.rows * job.inputs >= kParallelStaging) device.pool.run(job.rows, stage);
    else for (int row = 0; row < job.rows; ++row) stage(row, 0);
    device.pool.run(panels, [&](int panel, int) { device.kernels.multiply(job, panel); });
}

const Program::Value& Program::checked(int id) const {
    check(id >= 0 && size_t(id) < values_.size() && values_[id].width > 0, "no such value");
    return values_[id];
}

int Program::record(Value output, const std::vector<int>& inputs, Operation operation) {
    output.last_use = values_.size();
    for (int input : inputs) values_[input].last_use = values_.size();
    values_.push_back(output);
    operations_.push_back(std::move(operation));
    return int(values_.size()) - 1;
}

int Program::embed(std::shared_ptr<Matrix> table) {
    std::lock_guard lock(busy_);
    return record({table->inputs, false}, {}, [table](const Pass& pass, const Value& output) {
        const std::vector<int>& tokens = pass.rows.tokens;
        for (int token : tokens) check(token >= 0 && token < table->outputs, "a token lies outside the vocabulary");
        pass.device.pool.run(pass.rows.size(), [&](int row, int) { table->read_row(tokens[row], output.row(row)); });
    });
}

int Program::vectors(int width) {
    std::lock_guard lock(busy_);
    check(width >= 1 && width <= kMaxWidth, "the vectors' width is out of range");
    return record({width, false}, {}, [](const Pass& pass, const Value& output) {
        check(pass.rows.vectors.size() == size_t(pass.rows.size()) * output.width, "every row needs one vector");
        for (size_t row = 0; row < size_t(pass.rows.size()); ++row)
            std::copy_n(pass.rows.vectors.data() + row * output.width, output.width, output.row(row));
    });
}

int Program::rotation(std::vector<float> frequencies) {
    std::lock_guard lock(busy_);
    check(2 * frequencies.size() == size_t(cache_->head_dim), "a head needs head_dim / 2 frequencies");
    return record({cache_->head_dim, false}, {}, [frequencies](const Pass& pass, const Value& output) {
        for (int row = 0; row < pass.rows.size(); ++row)
            for (size_t i = 0; i < frequencies.size(); ++i) {
                float angle = float(pass.rows.positions[row]) * frequencies[i];
                output.row(row)[i] = std::cos(angle);
                output.row(row)[frequencies.size() + i] = std::sin(angle);
            }
    });
}

int Program::select(int input) {
    std::lock_guard lock(busy_);
    check(!checked(input).selected, "the value is selected already");
    return record({values_[input].width, true}, {input}, [this, input](const Pass& pass, const Value& output) {
        for (int row = 0; row < output.rows(pass); ++row)
            std::copy_n(values_[input].row(pass.rows.outputs[row]), output.width, output.row(row));
    });
}

int Program::join(std::vector<int> inputs) {
    std::lock_guard lock(busy_);
    check(!inputs.empty(), "there is nothing to join");
    Value result{0, checked(inputs[0]).selected};
    for (int input : inputs) {
        check(checked(input).selected == result.selected, "the values have different rows");
        check((result.width += values_[input].width) <= kMaxWidth, "the values are too wide together");
    }
    return record(result, inputs, [this, inputs](const Pass& pass, const Value& output) {
        for (int row = 0; row < output.rows(pass); ++row) {
            float* to = output.row(row);
            for (int input : inputs) to = std::copy_n(values_[input].row(row), values_[input].width, to);
        }
    });
}

std::pair<int, bool> Program::keep(int input) {
    std::lock_guard lock(busy_);
    record({0, checked(input).selected}, {input}, [this, input, index = kept_.size()](const Pass& pass, const Value&) {
        const Value& value = values_[input];
        for (size_t row = 0; row < size_t(value.rows(pass)); ++row)
            std::copy_n(value.row(row), value.width, pass.results[index].data() + row * value.width);
    });
    kept_.push_back(input);
    return {values_[input].width, values_[input].selected};
}

int Program::linear(int input, std::shared_ptr<Matrix> matrix, std::vector<float> norm, float eps,
                    std::optional<int> residual) {
    std::lock_guard lock(busy_);
    check(checked(input).width == matrix->inputs, "the input's width is not the matrix's");
    check(norm.empty() || norm.size() == size_t(matrix->inputs), "the norm's width is not the matrix's");
    Value result{matrix->outputs, values_[input].selected};
    check(!residual || (checked(*residual).width == result.width && values_[*residual].selected == result.selected),
          "the residual's shape is not the output's");
    return record(result, {input, residual.value_or(input)}, [=, this](const Pass& pass, const Value& output) {
        int rows = output.rows(pass), parts = (rows + kMaxLinearRows - 1) / kMaxLinearRows;
        for (int part = 0; part < parts; ++part) {
            int begin = rows * part / parts, end = rows * (part + 1) / parts;
            run_linear(pass.device,
                       {.format = matrix->format,
                        .rows = end - begin,
                        .inputs = matrix->inputs,
                        .blocks = matrix->blocks(),
                        .input = values_[input].row(begin),
                        .input_stride = values_[input].stride(),
                        .norm = or_null(norm),
                        .eps = eps,
                        .staged = staged_.reserve(size_t(end - begin) * matrix->blocks() * kBlock),
                        .weights = matrix->weights(),
                        .bias = matrix->bias(),
                        .gated = matrix->gated,
                        .residual = residual ? values_[*residual].row(begin) : nullptr,
                        .output = output.row(begin),
                        .output_stride = output.stride()},
                       matrix->panels());
        }
    });
}

int Program::attention(int qkv, int rotation, int layer, std::vector<float> query_norm, std::vector<float> key_norm,
                       float eps) {
    std::lock_guard lock(busy_);
    int kv_heads = cache_->kv_heads, heads = checked(qkv).width / cache_->head_dim - 2 * kv_heads;
    check(heads >= kv_heads && heads % kv_heads == 0 && heads <= 1024, "the queries do not suit the cache's shape");
    return record_attention(heads, qkv, rotation, layer, query_norm, key_norm, eps);
}

void Program::remember(int keys_values, int rotation, int layer, std::vector<float> key_norm, float eps) {
    std::lock_guard lock(busy_);
    record_attention(0, keys_values, rotation, layer, {}, key_norm, eps);
}

int Program::record_attention(int heads, int qkv, int rotation, int layer, std::vector<float> query_norm,
                              std::vector<float> key_norm, float eps) {
    int kv_heads = cache_->kv_heads, head_dim = cache_->head_dim;
    check(checked(qkv).width == (heads + 2 * kv_heads) * head_dim, "the input's heads do not suit the cache's shape");
    check(checked(rotation).width == head_dim, "the rotation's width is not head_dim");
    check(!values_[qkv].selected && !values_[rotation].selected, "attention needs every row");
    check(layer >= 0 && layer < cache_->layers, "the cache has no such layer");
    for (size_t size : {query_norm.size(), key_norm.size()})
        check(size == 0 || size == size_t(head_dim), "a head norm's width is not head_dim");
    return record({heads * head_dim, false}, {qkv, rotation}, [=, this](const Pass& pass, const Value& output) {
        run_attention(pass, {.heads = heads,
                             .kv_heads = kv_heads,
                             .head_dim = head_dim,
                             .value_stride = cache_->value_stride(),
                             .rows = pass.attention.data(),
                             .qkv = values_[qkv].data,
                             .qkv_stride = values_[qkv].stride(),
                             .rotation = values_[rotation].data,
                             .rotation_stride = values_[rotation].stride(),
                             .query_norm = or_null(query_norm),
                             .key_norm = or_null(key_norm),
                             .eps = eps,
                             .cache = cache_->layer(layer),
                             .head_size = cache_->head_size(),
                             .output = output.data,
                             .output_stride = output.stride()});
    });
}

void Program::run_attention(const Pass& pass, const AttentionJob& job) {
    // A task is one key-value head of a run of one sequence's rows.
    // With few heads, the rows are cut further so that the threads get equal shares.
    int threads = pass.device.pool.threads(), group = std::max(1, job.heads / job.kv_heads), extent = 0;
    int cuts = job.kv_heads < 4 * threads ? threads / std::gcd(threads, job.kv_heads) : 1;
    int most = std::max(1, std::min(kQueriesPerTask / group, (pass.rows.size() + cuts - 1) / cuts));
    std::vector<int> starts;
    for (int row = 0; row < pass.rows.size(); ++row) {
        if (row == 0 || job.rows[row].table != job.rows[row - 1].table || row - starts.back() == most)
            starts.push_back(row);
        extent = std::max(extent, job.rows[row].extent);
    }
    int runs = int(starts.size());
    starts.push_back(pass.rows.size());

    pass.device.pool.run(runs * job.kv_heads, [&](int task, int) {
        pass.device.kernels.store(job, starts[task % runs], starts[task % runs + 1], task / runs);
    });
    if (job.heads == 0) return;
    size_t share = align_up(attention_scratch(most * group, extent, job.value_stride), 4096);
    float* scratch = scratch_.reserve(share * threads);
    pass.device.pool.run(runs * job.kv_heads, [&](int task, int thread) {
        pass.device.kernels.attend(job, starts[task % runs], starts[task % runs + 1], task / runs, scratch + thread * share);
    });
}

void Program::run(Device& device, const Rows& rows, const std::vector<std::span<float>>& results,
                  const std::function<void()>& poll) {
    std::scoped_lock lock(busy_, device.busy);
    check(!values_.empty(), "the program is empty");
    Pass pass{device, rows, rows.checked(cache_->pages), results};
    check(results.size() == kept_.size(), "every kept value needs one result");
    for (size_t index = 0; index < kept_.size(); ++index) {
        const Value& value = values_[kept_[index]];
        check(results[index].size() == size_t(value.rows(pass)) * value.width, "a result has the wrong size");
    }

    std::vector<size_t> busy_until;  // for each buffer, the last operation that reads what it holds
    for (size_t step = 0; step < operations_.size(); ++step) {
        Value& output = values_[step];
        size_t free = std::find_if(busy_until.begin(), busy_until.end(), [&](size_t use) { return use < step; }) -
                      busy_until.begin();
        if (free == busy_until.size()) busy_until.emplace_back();
        if (free == buffers_.size()) buffers_.emplace_back();
        busy_until[free] = output.last_use;
        output.data = buffers_[free].reserve(output.rows(pass) * output.stride());
        operations_[step](pass, output);
        poll();
    }
}

}  // namespace foredraft
