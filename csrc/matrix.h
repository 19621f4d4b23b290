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
    Matrix(std::shared_ptr<Device> device, const std::string& format, int outputs, int inputs, bool gated,
           std::shared_ptr<const char> memory = nullptr, size_t size = 0);

    // Packs whole rows from `first_row` on. They come in the matrix's own format, as a file stores it. A quantised
    // matrix also takes any float format, and may then multiply each input's weights by a scale first.
    void load(int first_row, const std::string& source_format, std::span<const char> source,
              std::span<const float> input_scales = {});
    void load_bias(std::span<const float> bias);
    // For a balanced format, before any row is loaded: each input will be multiplied by its factor, and its weights divided.
    void load_balance(std::span<const float> factors);

    // Widens one row to out[inputs], which is how an embedding shares the head's weights.
    void read_row(int row, float* out) const;

    // The size of a matrix that is not made.
    static size_t bytes(const std::string& format, size_t rows, size_t inputs);

    int rows() const { return gated ? 2 * outputs : outputs; }
    int blocks() const { return (inputs + kBlock - 1) / kBlock; }
    int panels() const { return (rows() + kPanel - 1) / kPanel; }
    size_t panel_bytes() const { return panel_bytes(format.layout, inputs); }
    size_t bytes() const { return bytes(format.layout, rows(), inputs); }
    float* balance() const { return format.layout.balanced ? reinterpret_cast<float*>(weights_.get() + panels() * panel_bytes()) : nullptr; }
    const char* weights() const { return weights_.get(); }
    const float* bias() const { return biased_ ? bias_.data() : nullptr; }

    const std::shared_ptr<Device> device;
    const Format& format;
    const int outputs, inputs;
    const bool gated;

private:
    static size_t panel_bytes(const Layout& layout, size_t inputs);
    static size_t bytes(const Layout& layout, size_t rows, size_t inputs);

    int column_of(int row) const;  // counted across all panels
    char* panel_of(int row) const;
    void quantize_row(int row, const Format& source_format, const char* source, std::span<const float> input_scales);

    const bool borrowed_;
    std::shared_ptr<char> weights_;
    std::vector<float> bias_;  // never moves, since a pass on another device may be reading it
    std::atomic<bool> biased_{false};
};

}  // namespace foredraft
