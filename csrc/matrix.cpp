#include "matrix.h"

#include <algorithm>

#include "check.h"

namespace foredraft {

constexpr int kMaxSide = 1 << 22;

static const Format& format_named(const Kernels& kernels, const std::string& name) {
    for (const Format& format : std::span(kernels.formats, kernels.format_count))
        if (name == format.layout.name) return format;
    throw std::invalid_argument("there is no weight format " + name);
}

Matrix::Matrix(std::shared_ptr<Device> owner, const std::string& format, int outputs, int inputs, bool gated,
               std::shared_ptr<const char> memory, size_t size)
    : device(std::move(owner)), format(format_named(device->kernels, format)), outputs(outputs), inputs(inputs), gated(gated),
      borrowed_(memory) {
    check(outputs >= 1 && outputs <= kMaxSide && inputs >= 1 && inputs <= kMaxSide, "a matrix side is out of range");
    check(this->format.layout.staged_inputs <= kBlock || inputs % this->format.layout.staged_inputs == 0,
          "the format needs whole superblocks");
    std::lock_guard lock(device->busy);
    check(!memory || size >= bytes(), "the memory is too small for the matrix");
    weights_ = memory ? std::const_pointer_cast<char>(memory) : device->arena.allocate(bytes());
    if (!memory && balance()) std::fill_n(balance(), inputs, 1.0f);
    bias_.resize(size_t(panels()) * kPanel);
}

size_t Matrix::panel_bytes(const Layout& layout, size_t inputs) {
    return layout.header_bytes + (inputs + kBlock - 1) / kBlock * layout.block_bytes;
}

size_t Matrix::bytes(const Layout& layout, size_t rows, size_t inputs) {
    return (rows + kPanel - 1) / kPanel * panel_bytes(layout, inputs) + layout.balanced * sizeof(float) * inputs;
}

size_t Matrix::bytes(const std::string& format, size_t rows, size_t inputs) {
    return bytes(format_named(*supported_kernels().front(), format).layout, rows, inputs);
}

int Matrix::column_of(int row) const {
    if (!gated) return row;
    int output = row % outputs;
    return output / kHalfPanel * kPanel + row / outputs * kHalfPanel + output % kHalfPanel;
}

char* Matrix::panel_of(int row) const { return weights_.get() + size_t(column_of(row) / kPanel) * panel_bytes(); }

void Matrix::quantize_row(int row, const Format& source_format, const char* source, std::span<const float> input_scales) {
    thread_local std::vector<float> weights;
    weights.assign(align_up(inputs, kGroup), 0);
    source_format.widen_row(source, inputs, weights.data());
    for (size_t input = 0; input < input_scales.size(); ++input) weights[input] *= input_scales[input];
    if (const float* factors = balance())
        for (int input = 0; input < inputs; ++input) weights[input] /= factors[input];
    format.quantize_row(weights.data(), inputs, panel_of(row), column_of(row) % kPanel);
}

void Matrix::load(int first_row, const std::string& source_name, std::span<const char> source,
                  std::span<const float> input_scales) {
    const Format& source_format = format_named(device->kernels, source_name);
    const Layout& layout = source_format.layout;
    bool quantizing = format.quantize_row && source_format.widen_row;
    check(!borrowed_, "the matrix is in memory that it may not change");
    check((quantizing || (&source_format == &format && format.pack_row)) && inputs % layout.file_weights == 0,
          "the weights' format does not suit the matrix");
    check(input_scales.empty() || (quantizing && input_scales.size() == size_t(inputs)),
          "only weights that are to be quantised take scales, one for each input");
    size_t row_bytes = size_t(inputs) / layout.file_weights * layout.file_bytes, count = source.size() / row_bytes;
    check(source.size() % row_bytes == 0, "weights must be whole rows");
    check(first_row >= 0 && first_row + count <= size_t(rows()), "rows lie outside the matrix");
    std::lock_guard lock(device->busy);
    device->pool.run(int(count), [&](int index, int) {
        const char* from = source.data() + index * row_bytes;
        int row = first_row + index;
        if (quantizing) quantize_row(row, source_format, from, input_scales);
        else format.pack_row(from, inputs, panel_of(row), column_of(row) % kPanel);
    });
}

void Matrix::load_bias(std::span<const float> bias) {
    check(bias.size() == size_t(rows()), "a bias needs one entry a row");
    std::lock_guard lock(device->busy);
    for (int row = 0; row < rows(); ++row) bias_[column_of(row)] = bias[row];
    biased_ = true;
}

void Matrix::load_balance(std::span<const float> factors) {
    check(balance() && !borrowed_ && factors.size() == size_t(inputs), "only a balanced matrix takes factors, one for each input");
    std::lock_guard lock(device->busy);
    std::ranges::copy(factors, balance());
}

void Matrix::read_row(int row, float* out) const {
    format.read_row(panel_of(row), column_of(row) % kPanel, inputs, out);
    if (const float* factors = balance())
        for (int input = 0; input < inputs; ++input) out[input] *= factors[input];
}

}  // namespace foredraft
