// A linear layer's weights, packed in panels (see kernels.h).
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "device.h"

namespace foredraft {

class Matrix {
public:
    // A gated matrix has 2 * outputs rows: the gate's, then the up projection's.
    // It starts as zeros, unless it is given `memory` that holds the packed weights, which it only reads.
    Matrix(std::shared_ptr<Device> device, Format format, int outputs, int inputs, bool gated,
           std::shared_ptr<const char> memory = nullptr, size_t size = 0);

    // Packs whole rows from `first_row` on. They come in the matrix's own format, or any float format if it is quantised.
    // Then each input's weights may be multiplied by a scale first.
    void load(int first_row, Format source_format, std::span<const char> source, std::span<const float> input_scales = {});
    // Packs values [rows][inputs] that are quantised already, with fp16 scales [rows][inputs / kGroup].
    void load_quantized(int first_row, std::span<const int8_t> values, std::span<const uint16_t> scales);
    void load_bias(std::span<const float> bias);

    // Widens one row to out[inputs], which is how an embedding shares the head's weights.
    void read_row(int row, float* out) const;

    int rows() const { return gated ? 2 * outputs : outputs; }
    int blocks() const { return (inputs + kBlock - 1) / kBlock; }
    int panels() const { return (rows() + kPanel - 1) / kPanel; }
    size_t bytes() const { return panels() * panel_bytes(format, blocks()); }
    const char* weights() const { return weights_.get(); }
    const float* bias() const { return biased_ ? bias_.data() : nullptr; }

    const std::shared_ptr<Device> device;
    const Format format;
    const int outputs, inputs;
    const bool gated;

private:
    int column_of(int row) const;  // counted across all panels
    char* panel_of(int row) const;
    void copy_row(int row, const char* source);
    void quantize_row(int row, Format source_format, const char* source, std::span<const float> input_scales);
    int rows_to_load(int first_row, size_t size, size_t row_size) const;

    const bool borrowed_;
    std::shared_ptr<char> weights_;
    std::vector<float> bias_;  // never moves, since a pass on another device may be reading it
    std::atomic<bool> biased_{false};
};

}  // namespace foredraft
