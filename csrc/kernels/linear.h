// Linear layers. Weights stream from memory once, and every row is applied to each piece while it is at hand.
// Later pieces are fetched meanwhile, so a few rows cost what one row costs.
#pragma once

#include "float_panels.h"
#include "functions.h"
#include "integer_panels.h"
#include "kernels.h"

namespace foredraft {
namespace {

// Normalises a row, and puts it where the panels read it.
void stage(const LinearJob& job, int row) {
    const float* input = job.input + row * job.input_stride;
    float scale = job.norm ? inverse_rms(input, job.inputs, job.eps) : 1;
    for (int block = 0; block < job.blocks; ++block) {
        Floats values[kBlock / kLanes];
        UNROLLED for (int i = 0; i < kBlock / kLanes; ++i) {
            int at = block * kBlock + i * kLanes;
            values[i] = load_within(input, at, job.inputs);
            if (job.norm) values[i] = values[i] * scale * load_within(job.norm, at, job.inputs);
        }
        if (is_quantized(job.format)) {
            for (int i = 0; i < kBlock / kGroup; ++i) {
                size_t place = size_t(block * (kBlock / kGroup) + i) * job.rows + row;
                quantize(values + i * (kGroup / kLanes), job.format, static_cast<QuantizedGroup*>(job.staged)[place]);
            }
        } else {
            size_t place = size_t(block) * job.rows + row;
            __builtin_memcpy(static_cast<float*>(job.staged) + place * kBlock, values, sizeof values);
        }
    }
}

void multiply(const LinearJob& job, int panel) {
    alignas(64) float sums[kMaxLinearRows * kPanel];
    for (int at = 0; at < job.rows * kPanel; at += kLanes) store(sums + at, Floats{});

    const char* weights = job.weights + panel * panel_bytes(job.format, job.blocks);
    switch (job.format) {
        case Format::bf16: add_float_panel<Format::bf16>(job, weights, sums); break;
        case Format::f16: add_float_panel<Format::f16>(job, weights, sums); break;
        case Format::f32: add_float_panel<Format::f32>(job, weights, sums); break;
        case Format::int8: add_integer_panel<Format::int8>(job, weights, sums); break;
        case Format::int4: add_integer_panel<Format::int4>(job, weights, sums); break;
    }

    auto result = [&](int row, int column) {
        Floats sum = load(sums + row * kPanel + column);
        if (is_quantized(job.format)) sum *= load(weights + 4 * column);
        return job.bias ? sum + load(job.bias + panel * kPanel + column) : sum;
    };
    int width = job.gated ? kHalfPanel : kPanel;
    for (int row = 0; row < job.rows; ++row)
        for (int column = 0; column < width; column += kLanes) {
            Floats value = result(row, column);
            if (job.gated) value = silu(value) * result(row, kHalfPanel + column);
            size_t at = row * job.output_stride + panel * width + column;
            store(job.output + at, job.residual ? value + load(job.residual + at) : value);
        }
}

}  // namespace
}  // namespace foredraft
