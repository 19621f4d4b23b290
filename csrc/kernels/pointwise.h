// Operations on one row, element by element.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace foredraft {
namespace {

void pointwise(const PointwiseJob& job) {
    auto each = [&](auto function) {
        for (int at = 0; at < job.width; at += kLanes) store(job.output + at, function(load(job.x + at), at));
    };
    auto y = [&](int at) { return load_within(job.y, at, job.width); };
    float factor = job.factor;
    switch (job.kind) {
        case Pointwise::scale: return each([&](Floats x, int) { return x * factor; });
        case Pointwise::add: return each([&](Floats x, int at) { return x + y(at); });
        case Pointwise::add_scaled: return each([&](Floats x, int at) { return fma(y(at), splat(factor), x); });
        case Pointwise::silu: return each([&](Floats x, int) { return silu(x); });
        case Pointwise::gate: return each([&](Floats x, int at) { return apply_gate(job.activation, y(at), x); });
        case Pointwise::gate_all: return each([&](Floats x, int) { return apply_gate(job.activation, splat(*job.y), x); });
        case Pointwise::soft_cap:  // tanh u = 2 sigmoid(2 u) - 1
            return each([&](Floats x, int) { return (sigmoid(x * (2 / factor)) - 0.5f) * (2 * factor); });
        case Pointwise::rms_norm:
            factor = inverse_rms(job.x, job.width, job.factor);
            return each([&](Floats x, int at) { return x * factor * y(at); });
    }
}

}  // namespace
}  // namespace foredraft
