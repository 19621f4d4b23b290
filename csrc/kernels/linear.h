// Linear layers. Weights stream from memory once, and every row is applied to each piece while it is at hand.
// Later pieces are fetched meanwhile, so a few rows cost what one row costs.
#pragma once

#include "functions.h"
#include "kernels.h"
#include "prefetch.h"
#include "tiles.h"

namespace foredraft {
namespace {

// Normalises a row, and puts it where the panels read it.
template <class Panels> void stage(const LinearJob& job, int row) {
    const float* input = job.input + row * job.input_stride;
    for (int at = 0; job.norm && at < job.inputs; at += 16) __builtin_prefetch(job.norm + at);  // the weights have evicted it
    float scale = job.norm ? inverse_rms(input, job.inputs, job.eps) : 1;
    constexpr int size = greater(kBlock, Panels::kLayout.staged_inputs);
    for (int block = 0; block < job.blocks * kBlock / size; ++block) {
        alignas(64) float values[size];
        ROLLED for (int i = 0; i < size; i += kLanes) {
            int at = block * size + i;
            Floats value = load_within(input, at, job.inputs);
            if (job.norm) value = value * scale * load_within(job.norm, at, job.inputs);
            store(values + i, Panels::kLayout.balanced ? value * load(job.balance + at) : value);
        }
        Panels::stage_block(job, row, block, values);
    }
}

template <class Panels> INLINE size_t panel_bytes(const LinearJob& job) {
    return Panels::kLayout.header_bytes + size_t(job.blocks) * Panels::kLayout.block_bytes;
}

// Turns a panel's sums[rows][kPanel] into outputs.
template <class Panels> void write_outputs(const LinearJob& job, int panel, const float* sums) {
    const char* weights = job.weights + panel * panel_bytes<Panels>(job);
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

// A few rows wait mostly for memory, which on most CPUs delivers more when several distant places are read in turns. So
// their tasks take panels that lie far apart, and each of those streams goes on in the next task.
template <class Panels> void multiply(const LinearJob& job, LinearTask task) {
    alignas(64) float sums[kMaxLinearRows * kPanel];
    auto clear = [&](int rows) { for (int at = 0; at < rows * kPanel; at += kLanes) store(sums + at, Floats{}); };
    size_t bytes = panel_bytes<Panels>(job);
    if (job.rows <= Panels::kLayout.streamed_rows) {
        int streams = (task.panels - task.index + task.count - 1) / task.count;
        clear(streams * job.rows);
        with_constant<Panels::kLayout.streamed_rows>(job.rows, [&]<int Rows>() {
            Panels::template add_streams<Rows>(job, {job.weights + task.index * bytes, task.count * bytes, streams}, sums);
        });
        for (int stream = 0; stream < streams; ++stream)
            write_outputs<Panels>(job, task.index + stream * task.count, sums + stream * job.rows * kPanel);
        return;
    }
    int each = (task.panels + task.count - 1) / task.count;
    for (int panel = task.index * each; panel < lesser(task.panels, (task.index + 1) * each); ++panel) {
        clear(job.rows);
        Panels::add_products(job, job.weights + panel * bytes, sums);
        write_outputs<Panels>(job, panel, sums);
    }
}

}  // namespace
}  // namespace foredraft
