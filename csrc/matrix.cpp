#include "matrix.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "check.h"

namespace foredraft {
namespace {

constexpr int kMaxSide = 1 << 22;

template <class T> T read(const char* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

float from_f16(uint16_t bits) {
    float size = std::bit_cast<float>(uint32_t(bits & 0x7fff) << 13) * 0x1p112f;
    return bits & 0x8000 ? -size : size;
}

size_t source_size(Format format) { return format == Format::bf16 || format == Format::f16 ? 2 : 4; }

float widen(Format format, const char* from) {
    if (format == Format::f32) return read<float>(from);
    return format == Format::bf16 ? from_bf16(read<uint16_t>(from)) : from_f16(read<uint16_t>(from));
}

// Byte offsets within a panel.
size_t float_offset(Format format, int column, size_t input) {
    int place = format == Format::bf16 ? column % kHalfPanel * 2 + column / kHalfPanel : column;
    return (input * kPanel + place) * source_size(format);
}

size_t int8_offset(int column, size_t input) {
    return input / kGroup * kGroupBytes + input % kGroup / 4 * 4 * kPanel + column * 4 + input % 4;
}

size_t scale_offset(int column, size_t input) {
    return input / kGroup * kGroupBytes + kGroup * kPanel + float_offset(Format::bf16, column, 0);
}

template <size_t Size> void scatter(const char* source, int count, char* first) {
    for (size_t i = 0; i < size_t(count); ++i) std::memcpy(first + i * kPanel * Size, source + i * Size, Size);
}

void quantize_row(Format format, const char* source, int inputs, char* panel, int column) {
    for (int begin = 0; begin < inputs; begin += kGroup) {
        float values[kGroup] = {}, largest = 1e-30f;
        for (int i = 0; i < std::min(kGroup, inputs - begin); ++i)
            values[i] = widen(format, source + (begin + i) * source_size(format));
        for (float value : values) largest = std::max(largest, std::abs(value));
        auto scale = uint16_t((std::bit_cast<uint32_t>(largest / 127) + 0xffff) >> 16);  // bf16, rounded up
        std::memcpy(panel + scale_offset(column, begin), &scale, sizeof scale);
        float inverse = 1 / from_bf16(scale);
        for (int i = 0; i < kGroup; ++i) {
            float steps = std::max(-127.0f, std::min(127.0f, values[i] * inverse));  // in this order NaN is bounded too
            panel[int8_offset(column, begin + i)] = char(int(steps + std::copysign(0.5f, steps)));
        }
    }
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Device> owner, Format format, int outputs, int inputs, bool gated)
    : device(std::move(owner)), format(format), outputs(outputs), inputs(inputs), gated(gated) {
    check(outputs >= 1 && outputs <= kMaxSide && inputs >= 1 && inputs <= kMaxSide, "a matrix side is out of range");
    std::lock_guard lock(device->busy);
    weights_ = device->arena.allocate(bytes());
    bias_.resize(size_t(panels()) * kPanel);
}

int Matrix::column_of(int row) const {
    if (!gated) return row;
    int output = row % outputs;
    return output / kHalfPanel * kPanel + row / outputs * kHalfPanel + output % kHalfPanel;
}

char* Matrix::panel_of(int row) const {
    return weights_.get() + size_t(column_of(row) / kPanel) * blocks() * block_bytes(format);
}

void Matrix::pack_row(int row, Format source_format, const char* source) {
    char* panel = panel_of(row);
    int column = column_of(row) % kPanel;
    if (format == Format::int8) quantize_row(source_format, source, inputs, panel, column);
    else if (format == Format::f32) scatter<4>(source, inputs, panel + float_offset(format, column, 0));
    else scatter<2>(source, inputs, panel + float_offset(format, column, 0));
}

void Matrix::load(int first_row, Format source_format, std::span<const char> source) {
    check(source_format != Format::int8 && (source_format == format || format == Format::int8),
          "the weights' format does not suit the matrix");
    size_t row_bytes = inputs * source_size(source_format), count = source.size() / row_bytes;
    check(source.size() % row_bytes == 0, "weights must be whole rows");
    check(first_row >= 0 && first_row + count <= size_t(rows()), "rows lie outside the matrix");
    std::lock_guard lock(device->busy);
    device->pool.run(int(count), [&](int row, int) {
        pack_row(first_row + row, source_format, source.data() + row * row_bytes);
    });
}

void Matrix::load_bias(std::span<const float> bias) {
    check(bias.size() == size_t(rows()), "a bias needs one entry a row");
    std::lock_guard lock(device->busy);
    for (int row = 0; row < rows(); ++row) bias_[column_of(row)] = bias[row];
    biased_ = true;
}

void Matrix::read_row(int row, float* out) const {
    const char* panel = panel_of(row);
    int column = column_of(row) % kPanel;
    for (int input = 0; input < inputs; ++input) {
        if (format == Format::int8) {
            float scale = from_bf16(read<uint16_t>(panel + scale_offset(column, input)));
            out[input] = scale * read<int8_t>(panel + int8_offset(column, input));
        } else {
            out[input] = widen(format, panel + float_offset(format, column, input));
        }
    }
}

}  // namespace foredraft
