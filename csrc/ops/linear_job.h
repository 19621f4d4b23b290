// What the operations that multiply by a matrix share.
#pragma once

#include <algorithm>

#include "matrix.h"

namespace foredraft {

// The floats that `rows` staged rows take at most.
inline size_t staged_floats(const Matrix& matrix, size_t rows) { return rows * matrix.blocks() * kBlock; }

// A job for the matrix's panels from `first_panel` on. The caller adds its input and its output.
inline LinearJob linear_job(const Matrix& matrix, int first_panel, int rows, float* staged) {
    LinearJob job{};
    job.rows = rows;
    job.inputs = matrix.inputs;
    job.blocks = matrix.blocks();
    job.balance = matrix.balance();
    job.staged = staged;
    job.weights = matrix.weights() + first_panel * matrix.panel_bytes();
    job.bias = matrix.bias() ? matrix.bias() + size_t(first_panel) * kPanel : nullptr;
    job.gated = matrix.gated;
    return job;
}

inline void stage_rows(Device& device, const Matrix& matrix, const LinearJob& job) {
    device.pool.run(job.rows, size_t(job.rows) * job.inputs, [&](int row, int) { matrix.format.stage(job, row); });
}

// Into how many tasks each of `jobs` jobs is cut. A task has several panels only if every thread still gets a few tasks.
inline int task_count(const Device& device, int jobs, int panels) {
    int each = std::clamp(int(int64_t(jobs) * panels / (4 * device.pool.threads())), 1, device.streams);
    return (panels + each - 1) / each;
}

// Calls body(begin, end) for the fewest even parts of `rows` that each fit one job.
template <class Body> void in_parts(int rows, Body body) {
    int parts = (rows + kMaxLinearRows - 1) / kMaxLinearRows;
    for (int part = 0; part < parts; ++part) body(int(int64_t(rows) * part / parts), int(int64_t(rows) * (part + 1) / parts));
}

}  // namespace foredraft
