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

static void run_linear(Device& device, const Matrix& matrix, const LinearJob& job) {
    auto stage = [&](int row, int) { matrix.format.stage(job, row); };
    if (job.rows * job.inputs >= kParallelStaging) device.pool.run(job.rows, stage);
    else for (int row = 0; row < job.rows; ++row) stage(row, 0);
    device.pool.run(matrix.panels(), [&](int panel, int) { matrix.format.multiply(job, panel); });
}

static int all_rows(bool aux_rows) { return aux_rows ? kAuxRows : kRows; }

int Program::Pass::count(int groups) const {
    auto of = [&](int group, size_t size) { return groups & group ? int(size) : 0; };
    return of(kRows, first.rows.size()) + of(kOutputs, first.rows.outputs.size()) + of(kAuxRows, aux_rows.rows.size()) +
           of(kAuxOutputs, aux_rows.rows.outputs.size());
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

int Program::embed(std::shared_ptr<Matrix> table, bool aux_rows) {
    std::lock_guard lock(busy_);
    return record({table->inputs, all_rows(aux_rows)}, {}, [table](const Pass& pass, const Value& output) {
        const std::vector<int>& tokens = pass.set(output.groups).rows.tokens;
        for (int token : tokens) check(token >= 0 && token < table->outputs, "a token lies outside the vocabulary");
        pass.device.pool.run(output.rows(pass), [&](int row, int) { table->read_row(tokens[row], output.row(row)); });
    });
}

int Program::input_embeds(int width, bool aux_rows) {
    std::lock_guard lock(busy_);
    check(width >= 1 && width <= kMaxWidth, "the width of input_embeds is out of range");
    return record({width, all_rows(aux_rows)}, {}, [](const Pass& pass, const Value& output) {
        const Rows& rows = pass.set(output.groups).rows;
        check(rows.input_embeds.size() == size_t(rows.size()) * output.width, "every row needs one vector");
        for (size_t row = 0; row < size_t(rows.size()); ++row)
            std::copy_n(rows.input_embeds.data() + row * output.width, output.width, output.row(row));
    });
}

int Program::rope_table(std::vector<float> frequencies, bool aux_rows) {
    std::lock_guard lock(busy_);
    check(!frequencies.empty() && frequencies.size() <= kMaxHeadDim / 2, "a head needs head_dim / 2 frequencies");
    return record({2 * int(frequencies.size()), all_rows(aux_rows)}, {}, [frequencies](const Pass& pass, const Value& output) {
        const Rows& rows = pass.set(output.groups).rows;
        for (int row = 0; row < rows.size(); ++row)
            for (size_t i = 0; i < frequencies.size(); ++i) {
                float angle = float(rows.positions[row]) * frequencies[i];
                output.row(row)[i] = std::cos(angle);
                output.row(row)[frequencies.size() + i] = std::sin(angle);
            }
    });
}

int Program::rms_norm(int input, std::vector<float> norm, float eps) {
    std::lock_guard lock(busy_);
    check(norm.size() == size_t(checked(input).width), "the norm's width is not the input's");
    return record(values_[input], {input}, [=, this](const Pass& pass, const Value& output) {
        for (int row = 0; row < output.rows(pass); ++row) {
            const float* from = values_[input].row(row);
            float scale = 1 / std::sqrt(std::inner_product(from, from + output.width, from, 0.0) / output.width + eps);
            for (int i = 0; i < output.width; ++i) output.row(row)[i] = from[i] * scale * norm[i];
        }
    });
}

int Program::silu(int input) {
    std::lock_guard lock(busy_);
    return record(checked(input), {input}, [=, this](const Pass& pass, const Value& output) {
        for (int row = 0; row < output.rows(pass); ++row)
            std::transform(values_[input].row(row), values_[input].row(row) + output.width, output.row(row),
                           [](float x) { return x / (1 + std::exp(-x)); });
    });
}

int Program::scale(int input, float factor) {
    std::lock_guard lock(busy_);
    return record(checked(input), {input}, [=, this](const Pass& pass, const Value& output) {
        for (int row = 0; row < output.rows(pass); ++row)
            std::transform(values_[input].row(row), values_[input].row(row) + output.width, output.row(row),
                           [factor](float x) { return x * factor; });
    });
}

int Program::add(int first, int second) {
    std::lock_guard lock(busy_);
    check(checked(first).width == checked(second).width && values_[first].groups == values_[second].groups,
          "the values have different shapes");
    return record(values_[first], {first, second}, [=, this](const Pass& pass, const Value& output) {
        for (int row = 0; row < output.rows(pass); ++row)
            std::transform(values_[first].row(row), values_[first].row(row) + output.width, values_[second].row(row),
                           output.row(row), std::plus<float>());
    });
}

int Program::convolve(int input, int offsets, std::vector<float> kernel) {
    std::lock_guard lock(busy_);
    int width = checked(input).width, group = values_[input].groups;
    check((group == kRows || group == kAuxRows) && checked(offsets).groups == group, "a convolution needs every row of one set");
    check(!kernel.empty() && kernel.size() <= kMaxWidth && kernel.size() % width == 0, "the kernel's width is not the input's");
    int taps = int(kernel.size()) / width, groups = values_[offsets].width / taps;
    check(groups > 0 && groups * taps == values_[offsets].width && width % groups == 0, "the offsets do not suit the kernel");
    return record(values_[input], {input, offsets}, [=, this](const Pass& pass, const Value& output) {
        const Rows& rows = pass.set(group).rows;
        for (int row = 0; row < rows.size(); ++row) {
            float* to = output.row(row);
            std::fill_n(to, width, 0.0f);
            for (int tap = 0; tap < taps && tap <= row; ++tap) {
                if (rows.sequences[row - tap] != rows.sequences[row]) continue;
                if (int64_t(rows.positions[row - tap]) + tap != rows.positions[row]) continue;
                const float *from = values_[input].row(row - tap), *offset = values_[offsets].row(row) + tap * groups;
                for (int i = 0; i < width; ++offset)
                    for (int end = i + width / groups; i < end; ++i) to[i] += (kernel[tap * width + i] + *offset) * from[i];
            }
        }
    });
}

int Program::gather_output_rows(int input) {
    std::lock_guard lock(busy_);
    int groups = checked(input).groups;
    check(groups == kRows || groups == kAuxRows, "the value is gathered already, or stacked");
    return record({values_[input].width, 2 * groups}, {input}, [this, input](const Pass& pass, const Value& output) {
        const std::vector<int>& outputs = pass.set(output.groups).rows.outputs;
        for (int row = 0; row < output.rows(pass); ++row)
            std::copy_n(values_[input].row(outputs[row]), output.width, output.row(row));
    });
}

int Program::concat(std::vector<int> inputs) {
    std::lock_guard lock(busy_);
    check(!inputs.empty(), "there is nothing to concatenate");
    Value result{0, checked(inputs[0]).groups};
    for (int input : inputs) {
        check(checked(input).groups == result.groups, "the values have different rows");
        check((result.width += values_[input].width) <= kMaxWidth, "the values are too wide together");
    }
    return record(result, inputs, [this, inputs](const Pass& pass, const Value& output) {
        for (int row = 0; row < output.rows(pass); ++row) {
            float* to = output.row(row);
            for (int input : inputs) to = std::copy_n(values_[input].row(row), values_[input].width, to);
        }
    });
}

int Program::stack(int first, int aux_rows) {
    std::lock_guard lock(busy_);
    check(checked(first).groups < kAuxRows && checked(aux_rows).groups % kAuxRows == 0, "auxiliary rows go below the others");
    check(values_[first].width == values_[aux_rows].width, "the values have different widths");
    Value result{values_[first].width, values_[first].groups | values_[aux_rows].groups};
    return record(result, {first, aux_rows}, [=, this](const Pass& pass, const Value& output) {
        float* to = output.data;
        for (int part : {first, aux_rows}) to = std::copy_n(values_[part].data, values_[part].rows(pass) * output.stride(), to);
    });
}

int Program::unstack(int input, bool aux_rows) {
    std::lock_guard lock(busy_);
    int above = checked(input).groups % kAuxRows, below = values_[input].groups - above;
    check(above && below, "the value is not stacked");
    return record({values_[input].width, aux_rows ? below : above}, {input}, [=, this](const Pass& pass, const Value& output) {
        std::copy_n(values_[input].row(aux_rows ? pass.count(above) : 0), output.rows(pass) * output.stride(), output.data);
    });
}

std::pair<int, int> Program::keep(int input) {
    std::lock_guard lock(busy_);
    record({0, checked(input).groups}, {input}, [this, input, index = kept_.size()](const Pass& pass, const Value&) {
        const Value& value = values_[input];
        for (size_t row = 0; row < size_t(value.rows(pass)); ++row)
            std::copy_n(value.row(row), value.width, pass.results[index].data() + row * value.width);
    });
    kept_.push_back(input);
    return {values_[input].width, values_[input].groups};
}

int Program::linear(int input, std::shared_ptr<Matrix> matrix, std::vector<float> norm, float eps,
                    std::optional<int> residual, Activation activation) {
    std::lock_guard lock(busy_);
    check(checked(input).width == matrix->inputs, "the input's width is not the matrix's");
    check(norm.empty() || norm.size() == size_t(matrix->inputs), "the norm's width is not the matrix's");
    Value result{matrix->outputs, values_[input].groups};
    check(!residual || (checked(*residual).width == result.width && values_[*residual].groups == result.groups),
          "the residual's shape is not the output's");
    return record(result, {input, residual.value_or(input)}, [=, this](const Pass& pass, const Value& output) {
        int rows = output.rows(pass), parts = (rows + kMaxLinearRows - 1) / kMaxLinearRows;
        for (int part = 0; part < parts; ++part) {
            int begin = rows * part / parts, end = rows * (part + 1) / parts;
            run_linear(pass.device, *matrix,
                       {.rows = end - begin,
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
                        .activation = activation,
                        .residual = residual ? values_[*residual].row(begin) : nullptr,
                        .output = output.row(begin),
                        .output_stride = output.stride()});
        }
    });
}

int Program::attention(int qkv, int rope_table, int layer, std::vector<float> query_norm, std::vector<float> key_norm,
                       float eps, float scale) {
    std::lock_guard lock(busy_);
    int kv_heads = cache_->layer(layer).kv_heads, heads = checked(qkv).width / cache_->layer(layer).head_dim - 2 * kv_heads;
    check(heads >= kv_heads && heads % kv_heads == 0 && heads <= 1024, "the queries do not suit the cache's shape");
    return record_attention(heads, qkv, rope_table, layer, query_norm, key_norm, eps, scale);
}

void Program::write_kv(int keys_values, int rope_table, int layer, std::vector<float> key_norm, float eps) {
    std::lock_guard lock(busy_);
    record_attention(0, keys_values, rope_table, layer, {}, key_norm, eps, 1);
}

int Program::record_attention(int heads, int qkv, int rope_table, int layer, std::vector<float> query_norm,
                              std::vector<float> key_norm, float eps, float scale) {
    KVStore::Layer cache = cache_->layer(layer);
    int kv_heads = cache.kv_heads, head_dim = cache.head_dim;
    check(checked(qkv).width == (heads + 2 * kv_heads) * head_dim, "the input's heads do not suit the cache's shape");
    check(checked(rope_table).width == head_dim, "the RoPE table's width is not head_dim");
    int group = values_[qkv].groups;
    check((group == kRows || group == kAuxRows) && values_[rope_table].groups == group, "attention needs every row of one set");
    for (size_t size : {query_norm.size(), key_norm.size()})
        check(size == 0 || size == size_t(head_dim), "a head norm's width is not head_dim");
    return record({heads * head_dim, group}, {qkv, rope_table}, [=, this](const Pass& pass, const Value& output) {
        AttentionJob job{.heads = heads,
                         .kv_heads = kv_heads,
                         .head_dim = head_dim,
                         .value_stride = cache.value_stride(),
                         .rows = pass.set(group).attention.data(),
                         .qkv = values_[qkv].data,
                         .qkv_stride = values_[qkv].stride(),
                         .rope_table = values_[rope_table].data,
                         .rope_stride = values_[rope_table].stride(),
                         .query_norm = or_null(query_norm),
                         .key_norm = or_null(key_norm),
                         .eps = eps,
                         .scale = scale,
                         .cache = cache.data,
                         .head_size = cache.head_size(),
                         .output = output.data,
                         .output_stride = output.stride()};
        run_attention(pass.device, output.rows(pass), job);
    });
}

void Program::run_attention(Device& device, int rows, const AttentionJob& job) {
    // A task is one key-value head of a run of one sequence's rows.
    // With few heads, the rows are cut further so that the threads get equal shares.
    int threads = device.pool.threads(), group = std::max(1, job.heads / job.kv_heads), extent = 0;
    int cuts = job.kv_heads < 4 * threads ? threads / std::gcd(threads, job.kv_heads) : 1;
    int most = std::max(1, std::min(kQueriesPerTask / group, (rows + cuts - 1) / cuts));
    std::vector<int> starts;
    for (int row = 0; row < rows; ++row) {
        if (row == 0 || job.rows[row].table != job.rows[row - 1].table || row - starts.back() == most)
            starts.push_back(row);
        extent = std::max(extent, job.rows[row].extent);
    }
    int runs = int(starts.size());
    starts.push_back(rows);

    device.pool.run(runs * job.kv_heads, [&](int task, int) {
        device.kernels.store(job, starts[task % runs], starts[task % runs + 1], task / runs);
    });
    if (job.heads == 0) return;
    size_t share = align_up(attention_scratch(most * group, extent, job.value_stride), 4096);
    float* scratch = scratch_.reserve(share * threads);
    device.pool.run(runs * job.kv_heads, [&](int task, int thread) {
        device.kernels.attend(job, starts[task % runs], starts[task % runs + 1], task / runs, scratch + thread * share);
    });
}

void Program::run(Device& device, const Rows& rows, const Rows& aux_rows, const std::vector<std::span<float>>& results,
                  const std::function<void()>& poll) {
    std::scoped_lock lock(busy_, device.busy);
    check(!values_.empty(), "the program is empty");
    Pass pass{device, {rows, rows.checked(cache_->pages)}, {aux_rows, aux_rows.checked(cache_->pages)}, results};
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
