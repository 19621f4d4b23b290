// Records linear layers.
#include "check.h"
#include "linear_job.h"
#include "program.h"

namespace foredraft {

int Program::linear(int input, std::shared_ptr<Matrix> matrix, std::vector<float> norm, float eps,
                    std::optional<int> residual, Activation activation) {
    std::lock_guard lock(busy_);
    check(checked(input).width == matrix->inputs, "the input's width is not the matrix's");
    check(norm.empty() || norm.size() == size_t(matrix->inputs), "the norm's width is not the matrix's");
    Value result{matrix->outputs, values_[input].groups};
    check(!residual || (checked(*residual).width == result.width && values_[*residual].groups == result.groups),
          "the residual's shape is not the output's");
    return record(result, {input, residual.value_or(input)}, [=, this](const Pass& pass, const Value& output) {
        in_parts(output.rows(pass), [&](int begin, int end) {
            LinearJob job = linear_job(*matrix, 0, end - begin, staged_.reserve(staged_floats(*matrix, end - begin)));
            job.input = values_[input].row(begin), job.input_stride = values_[input].stride();
            job.norm = or_null(norm), job.eps = eps, job.activation = activation;
            job.residual = residual ? values_[*residual].row(begin) : nullptr;
            job.output = output.row(begin), job.output_stride = output.stride();
            stage_rows(pass.device, *matrix, job);
            int panels = matrix->panels();
            int tasks = job.rows <= matrix->format.layout.streamed_rows ? task_count(pass.device, 1, panels) : panels;
            pass.device.pool.run(tasks, [&](int task, int) { matrix->format.multiply(job, {task, tasks, panels}); });
        });
    });
}

int Program::linear_blocks(int input, std::shared_ptr<Matrix> matrix, int most) {
    std::lock_guard lock(busy_);
    check(checked(input).width == matrix->inputs && !matrix->gated, "the matrix is gated, or not of the input's width");
    check(most >= 1 && most <= kMaxWidth / kPanel, "the number of blocks is out of range");
    return record({most * kPanel, values_[input].groups}, {input}, [=, this](const Pass& pass, const Value& output) {
        const std::vector<int>& panels = pass.first.rows.blocks;
        check(panels.size() <= size_t(most), "the pass lists too many blocks");
        for (int panel : panels) check(panel >= 0 && panel < matrix->panels(), "a block lies outside the matrix");
        in_parts(output.rows(pass), [&](int begin, int end) {
            float* staged = staged_.reserve(staged_floats(*matrix, end - begin));
            LinearJob staging = linear_job(*matrix, 0, end - begin, staged);
            staging.input = values_[input].row(begin), staging.input_stride = values_[input].stride();
            stage_rows(pass.device, *matrix, staging);
            pass.device.pool.run(int(panels.size()), [&](int index, int) {
                LinearJob job = linear_job(*matrix, panels[index], end - begin, staged);
                job.output = output.row(begin) + index * kPanel, job.output_stride = output.stride();
                matrix->format.multiply(job, {0, 1, 1});
            });
        });
    });
}

}  // namespace foredraft
