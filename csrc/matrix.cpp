#include "matrix.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "check.h"

namespace foredraft {
namespace {

constexpr int kMaxSide = 1 << 22;
constexpr float kLargestWeight = 32768;  // of a quantised row, once it is divided by its factor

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

size_t group_offset(Format format, size_t group) { return factor_bytes(format) + group * group_bytes(format); }

size_t scale_offset(Format format, int column, size_t group) {
    return group_offset(format, group) + value_bytes(format) + 2 * column;
}

size_t value_offset(Format format, int column, size_t input) {
    size_t run = input % kGroup / (format == Format::int4 ? 8 : 4);
    return group_offset(format, input / kGroup) + 4 * (run * kPanel + column) + input % 4;
}

template <size_t Size> void scatter(const char* source, int count, char* first) {
    for (size_t i = 0; i < size_t(count); ++i) std::memcpy(first + i * kPanel * Size, source + i * Size, Size);
}

void write_group(Format format, char* panel, int column, size_t group, const int8_t* values, uint16_t scale) {
    std::memcpy(panel + scale_offset(format, column, group), &scale, sizeof scale);
    for (int i = 0; i < kGroup; i += format == Format::int4 ? 8 : 4) {
        char* to = panel + value_offset(format, column, group * kGroup + i);
        if (format == Format::int8) std::memcpy(to, values + i, 4);
        else for (int j = 0; j < 4; ++j) to[j] = char((values[i + j] + 8) | (values[i + 4 + j] + 8) << 4);
    }
}

float read_quantized(Format format, const char* panel, int column, size_t input) {
    int value = read<int8_t>(panel + value_offset(format, column, input));
    if (format == Format::int4) value = (value >> (input & 4) & 15) - 8;
    return float(value) * from_f16(read<uint16_t>(panel + scale_offset(format, column, input / kGroup))) *
           read<float>(panel + 4 * column);
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Device> owner, Format format, int outputs, int inputs, bool gated,
               std::shared_ptr<const char> memory, size_t size)
    : device(std::move(owner)), format(format), outputs(outputs), inputs(inputs), gated(gated), borrowed_(memory) {
    check(outputs >= 1 && outputs <= kMaxSide && inputs >= 1 && inputs <= kMaxSide, "a matrix side is out of range");
    std::lock_guard lock(device->busy);
    check(!memory || size >= bytes(), "the memory is too small for the matrix");
    weights_ = memory ? std::const_pointer_cast<char>(memory) : device->arena.allocate(bytes());
    bias_.resize(size_t(panels()) * kPanel);
}

int Matrix::column_of(int row) const {
    if (!gated) return row;
    int output = row % outputs;
    return output / kHalfPanel * kPanel + row / outputs * kHalfPanel + output % kHalfPanel;
}

char* Matrix::panel_of(int row) const {
    return weights_.get() + size_t(column_of(row) / kPanel) * panel_bytes(format, blocks());
}

void Matrix::quantize_row(int row, Format source_format, const char* source, std::span<const float> input_scales) {
    char* panel = panel_of(row);
    int column = column_of(row) % kPanel;
    thread_local std::vector<float> weights;
    weights.assign(align_up(inputs, kGroup), 0);
    size_t size = source_size(source_format);
    for (int input = 0; input < inputs; ++input) weights[input] = widen(source_format, source + input * size);
    for (size_t input = 0; input < input_scales.size(); ++input) weights[input] *= input_scales[input];
    float largest = 1e-25f;
    for (float weight : weights) largest = std::max(largest, std::abs(weight));
    float factor = largest / kLargestWeight, inverse = 1 / factor;
    std::memcpy(panel + 4 * column, &factor, sizeof factor);
    for (float& weight : weights) weight *= inverse;
    for (int begin = 0; begin < inputs; begin += kGroup) {
        int8_t values[kGroup];
        uint16_t scale;
        device->kernels.quantize(format, &weights[begin], values, &scale);
        write_group(format, panel, column, begin / kGroup, values, scale);
    }
}

void Matrix::copy_row(int row, const char* source) {
    char* first = panel_of(row) + float_offset(format, column_of(row) % kPanel, 0);
    if (format == Format::f32) scatter<4>(source, inputs, first);
    else scatter<2>(source, inputs, first);
}

int Matrix::rows_to_load(int first_row, size_t size, size_t row_size) const {
    check(!borrowed_, "the matrix is in memory that it may not change");
    check(size % row_size == 0, "weights must be whole rows");
    check(first_row >= 0 && first_row + size / row_size <= size_t(rows()), "rows lie outside the matrix");
    return int(size / row_size);
}

void Matrix::load(int first_row, Format source_format, std::span<const char> source,
                  std::span<const float> input_scales) {
    check(input_scales.empty() || (is_quantized(format) && input_scales.size() == size_t(inputs)),
          "only a quantised matrix takes scales, one for each input");
    check(!is_quantized(source_format) && (source_format == format || is_quantized(format)),
          "the weights' format does not suit the matrix");
    size_t row_bytes = inputs * source_size(source_format);
    int count = rows_to_load(first_row, source.size(), row_bytes);
    std::lock_guard lock(device->busy);
    device->pool.run(count, [&](int row, int) {
        const char* from = source.data() + row * row_bytes;
        if (is_quantized(format)) quantize_row(first_row + row, source_format, from, input_scales);
        else copy_row(first_row + row, from);
    });
}

void Matrix::load_quantized(int first_row, std::span<const int8_t> values, std::span<const uint16_t> scales) {
    check(is_quantized(format) && inputs % kGroup == 0, "the weights' format does not suit the matrix");
    check(scales.size() * kGroup == values.size(), "every group needs one scale");
    int count = rows_to_load(first_row, values.size(), inputs);
    int beyond_4_bits = 0;
    for (int8_t value : values) beyond_4_bits |= (value + 8) & ~15;
    check(format == Format::int8 || !beyond_4_bits, "a value does not fit 4 bits");
    std::lock_guard lock(device->busy);
    device->pool.run(count, [&](int row, int) {
        char* panel = panel_of(first_row + row);
        int column = column_of(first_row + row) % kPanel;
        const float factor = 1;
        std::memcpy(panel + 4 * column, &factor, sizeof factor);
        for (size_t group = 0, groups = inputs / kGroup, at = row * groups; group < groups; ++group, ++at)
            write_group(format, panel, column, group, &values[at * kGroup], scales[at]);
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
    for (int input = 0; input < inputs; ++input)
        out[input] = is_quantized(format) ? read_quantized(format, panel, column, input)
                                          : widen(format, panel + float_offset(format, column, input));
}

}  // namespace foredraft
