#include "program.h"

#include <algorithm>
#include <cmath>

#include "check.h"

namespace foredraft {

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

int Program::rope_table(std::vector<float> frequencies, float factor, bool aux_rows) {
    std::lock_guard lock(busy_);
    check(!frequencies.empty() && frequencies.size() <= kMaxHeadDim / 2, "a head needs between 1 and head_dim / 2 frequencies");
    return record({2 * int(frequencies.size()), all_rows(aux_rows)}, {}, [=](const Pass& pass, const Value& output) {
        const Rows& rows = pass.set(output.groups).rows;
        for (int row = 0; row < rows.size(); ++row)
            for (size_t i = 0; i < frequencies.size(); ++i) {
                float angle = float(rows.positions[row]) * frequencies[i];
                output.row(row)[i] = factor * std::cos(angle);
                output.row(row)[frequencies.size() + i] = factor * std::sin(angle);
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

int Program::columns(int input, int first, int width) {
    std::lock_guard lock(busy_);
    check(first >= 0 && width >= 1 && first <= checked(input).width - width, "the columns lie outside the value");
    return record({width, values_[input].groups}, {input}, [=, this](const Pass& pass, const Value& output) {
        for (int row = 0; row < output.rows(pass); ++row) std::copy_n(values_[input].row(row) + first, width, output.row(row));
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
        pass.device.pool.run_pieces(value.rows(pass), value.width, kTaskWidth, [&](size_t row, int first, int count) {
            std::copy_n(value.row(row) + first, count, &pass.results[index][row * value.width + first]);
        });
    });
    kept_.push_back(input);
    return {values_[input].width, values_[input].groups};
}

void Program::run(Device& device, const Rows& rows, const Rows& aux_rows, const std::vector<std::span<float>>& results,
                  const std::function<void()>& poll) {
    std::scoped_lock lock(busy_, device.busy);
    check(!values_.empty(), "the program is empty");
    auto checked_set = [&](const Rows& each) {
        RowSet set{each, each.checked(false, cache_->pages), {}, {}, {}};
        if (cache_->has_transient_layers()) set.transient = each.checked(true, cache_->transient_pages);
        set.causal = up_to_own_slots(set.transient);
        return set;
    };
    Pass pass{device, checked_set(rows), checked_set(aux_rows), results};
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
