// Linear layers. Weights stream from memory once, and every row is applied to each piece while it is at hand.
// Later pieces are fetched meanwhile, so a few rows cost what one row costs.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace foredraft {
namespace {

// Normalises a row, and puts it where the panels read it.
template <class Panels> void stage(const LinearJob& job, int row) {
    const float* input = job.input + row * job.input_stride;
    float scale = job.norm ? inverse_rms(input, job.inputs, job.eps) : 1;
    constexpr int size = greater(kBlock, Panels::kLayout.staged_inputs);
    for (int block = 0; block < job.blocks * kBlock / size; ++block) {
        Floats values[size / kLanes];
        UNROLLED for (int i = 0; i < size / kLanes; ++i) {
            int at = block * size + i * kLanes;
            values[i] = load_within(input, at, job.inputs);
            if (job.norm) values[i] = values[i] * scale * load_within(job.norm, at, job.inputs);
        }
        Panels::stage_block(job, row, block, values);
    }
}

template <class Panels> void multiply(const LinearJob& job, int panel) {
    alignas(64) float sums[kMaxLinearRows * kPanel];
    for (int at = 0; at < job.rows * kPanel; at += kLanes) store(sums + at, Floats{});

    constexpr Layout layout = Panels::kLayout;
    const char* weights = job.weights + panel * (layout.header_bytes + size_t(job.blocks) * layout.block_bytes);
    Panels::add_products(job, weights, sums);

    auto result = [&](int row, int column) {
        Floats sum = Panels::finish(load(sums + row * kPanel + column), weights, column);
        return job.bias ? sum + load(job.bias + panel * kPanel + column) : sum;
    };
    int width = job.gated ? kHalfPanel : kPanel;
    for (int row = 0; row < job.rows; ++row)
        for (int column = 0; column < width; column += kLanes) {
            Floats value = result(row, column);
            if (job.gated) value = apply_gate(job.activation, value, result(row, kHalfPanel + column));
            size_t at = row * job.output_stride + panel * width + column;
            store(job.output + at, job.residual ? value + load(job.residual + at) : value);
        }
}

}  // namespace
}  // namespace foredraft
