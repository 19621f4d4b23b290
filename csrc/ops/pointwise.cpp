// Records the operations that work element by element.
#include <algorithm>

#include "check.h"
#include "program.h"

namespace foredraft {

int Program::record_pointwise(Pointwise kind, int x, std::optional<int> y, float factor, Activation activation,
                              std::vector<float> weights) {
    int width = checked(x).width, piece = kind == Pointwise::rms_norm ? width : kTaskWidth;
    check(!y || (checked(*y).width == (kind == Pointwise::gate_all ? 1 : width) && values_[*y].groups == values_[x].groups),
          "the values have different shapes");
    return record(values_[x], {x, y.value_or(x)}, [=, this](const Pass& pass, const Value& output) {
        pass.device.pool.run_pieces(output.rows(pass), width, piece, [&](int row, int first, int count) {
            const float* other = y ? values_[*y].row(row) + (kind == Pointwise::gate_all ? 0 : first) : weights.data();
            pass.device.kernels.pointwise({kind, count, values_[x].row(row) + first, other, factor, activation, output.row(row) + first});
        });
    });
}

int Program::rms_norm(int input, std::vector<float> norm, float eps) {
    std::lock_guard lock(busy_);
    check(norm.size() == size_t(checked(input).width), "the norm's width is not the input's");
    return record_pointwise(Pointwise::rms_norm, input, {}, eps, {}, norm);
}

int Program::silu(int input) {
    std::lock_guard lock(busy_);
    return record_pointwise(Pointwise::silu, input, {}, 0);
}

int Program::scale(int input, float factor) {
    std::lock_guard lock(busy_);
    return record_pointwise(Pointwise::scale, input, {}, factor);
}

int Program::add(int first, int second) {
    std::lock_guard lock(busy_);
    return record_pointwise(Pointwise::add, first, second, 0);
}

int Program::soft_cap(int input, float cap) {
    std::lock_guard lock(busy_);
    return record_pointwise(Pointwise::soft_cap, input, {}, cap);
}

int Program::gate(int input, int gates, Activation activation) {
    std::lock_guard lock(busy_);
    return record_pointwise(checked(gates).width == 1 ? Pointwise::gate_all : Pointwise::gate, input, gates, 0, activation);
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

}  // namespace foredraft
