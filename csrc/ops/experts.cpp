// Records a mixture of experts. The rows are grouped by expert, so a pass reads each chosen expert once. A row then adds
// up its experts in the order of its own ranking, so that its result does not depend on the other rows.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "check.h"
#include "linear_job.h"
#include "program.h"

namespace foredraft {
namespace {

constexpr int kMaxTopK = 64;

// One of the experts that one row has chosen.
struct Choice {
    int expert;
    float weight;
    int place;  // its row among the experts' inputs and outputs, which are sorted by expert
};

// Fills choices[top_k], the best first. The lowest index wins a tie, and NaN counts as the lowest of all.
void route(const float* logits, int experts, const Routing& routing, Choice* choices) {
    float best[kMaxTopK];
    int found = 0;
    for (int expert = 0; expert < experts; ++expert) {
        float logit = std::isnan(logits[expert]) ? -INFINITY : logits[expert];
        if (found == routing.top_k && logit <= best[found - 1]) continue;
        int at = found < routing.top_k ? found++ : found - 1;
        for (; at > 0 && best[at - 1] < logit; --at) best[at] = best[at - 1], choices[at] = choices[at - 1];
        best[at] = logit, choices[at].expert = expert;
    }
    float total = 0;
    for (float logit : routing.renormalize ? std::span<const float>(best, found) : std::span(logits, experts))
        total += std::exp(logit - best[0]);
    for (int rank = 0; rank < found; ++rank)
        choices[rank].weight = std::exp(best[rank] - best[0]) / total * (routing.scales.empty() ? 1 : routing.scales[choices[rank].expert]);
}

// The places [begin, end) that one job computes with one expert.
struct Share {
    int expert, begin, end;
};

struct Assignment {
    std::vector<int> rows;  // for each place
    std::vector<Share> shares;

    // Gives each choice its place.
    Assignment(std::vector<Choice>& choices, int experts, int top_k) : rows(choices.size()) {
        std::vector<int> starts(experts + 1);
        for (const Choice& choice : choices) ++starts[choice.expert + 1];
        std::partial_sum(starts.begin(), starts.end(), starts.begin());
        for (int expert = 0; expert < experts; ++expert)
            in_parts(starts[expert + 1] - starts[expert],
                     [&](int begin, int end) { shares.push_back({expert, starts[expert] + begin, starts[expert] + end}); });
        for (size_t index = 0; index < choices.size(); ++index)
            rows[choices[index].place = starts[choices[index].expert]++] = int(index / top_k);
    }
};

// Copies a job's rows, which `rows` lists, from among those that `all` has staged.
void gather_staged(const Layout& layout, const LinearJob& all, const int* rows, const LinearJob& job) {
    auto* from = static_cast<const char*>(all.staged);
    auto* to = static_cast<char*>(job.staged);
    size_t bytes = layout.staged_bytes;
    for (int piece = 0; piece < all.blocks * kBlock / layout.staged_inputs; ++piece, from += all.rows * bytes)
        for (int row = 0; row < job.rows; ++row, to += bytes) std::memcpy(to, from + rows[row] * bytes, bytes);
}

// One job for each share, with `output` [places][width]. `staged` has room for every place.
std::vector<LinearJob> expert_jobs(const Matrix& matrix, int experts, const Assignment& assignment, float* staged, float* output) {
    std::vector<LinearJob> jobs;
    for (auto [expert, begin, end] : assignment.shares) {
        jobs.push_back(linear_job(matrix, expert * (matrix.panels() / experts), end - begin, staged + staged_floats(matrix, begin)));
        jobs.back().output_stride = matrix.outputs / experts;
        jobs.back().output = output + begin * jobs.back().output_stride;
    }
    return jobs;
}

void multiply_all(Device& device, const Matrix& matrix, int experts, const std::vector<LinearJob>& jobs) {
    int panels = matrix.panels() / experts, tasks = task_count(device, int(jobs.size()), panels);
    device.pool.run(int(jobs.size()) * tasks,
                    [&](int task, int) { matrix.format.multiply(jobs[task / tasks], {task % tasks, tasks, panels}); });
}

}  // namespace

int Program::experts(int input, int router_logits, std::shared_ptr<Matrix> gate_up, std::shared_ptr<Matrix> down,
                     std::vector<float> norm, float eps, Activation activation, Routing routing) {
    std::lock_guard lock(busy_);
    int width = checked(input).width, experts = checked(router_logits).width, inner = down->inputs, top_k = routing.top_k;
    check(values_[router_logits].groups == values_[input].groups, "the values have different rows");
    check(top_k >= 1 && top_k <= std::min(experts, kMaxTopK), "top_k is out of range");
    check(gate_up->gated && gate_up->inputs == width && gate_up->outputs == int64_t(experts) * inner && !down->gated &&
              down->outputs == int64_t(experts) * width,
          "the matrices do not suit the experts");
    check(inner % kHalfPanel == 0 && width % kPanel == 0, "each expert must fill whole panels");
    check(norm.empty() || norm.size() == size_t(width), "the norm's width is not the input's");
    check(routing.scales.empty() || routing.scales.size() == size_t(experts), "every expert needs one scale");

    return record(values_[input], {input, router_logits}, [=, this](const Pass& pass, const Value& output) {
        Pool& pool = pass.device.pool;
        int rows = output.rows(pass);
        size_t places = size_t(rows) * top_k;
        std::vector<Choice> choices(places);
        LinearJob all = linear_job(*gate_up, 0, rows, staged_.reserve(staged_floats(*gate_up, rows)));
        all.input = values_[input].data, all.input_stride = values_[input].stride(), all.norm = or_null(norm), all.eps = eps;
        pool.run(rows, size_t(rows) * width, [&](int row, int) {
            route(values_[router_logits].row(row), experts, routing, &choices[size_t(row) * top_k]);
            gate_up->format.stage(all, row);
        });
        Assignment assignment(choices, experts, top_k);

        size_t staged_size = std::max(staged_floats(*gate_up, places), staged_floats(*down, places));
        float *staged = scratch_.reserve(staged_size + places * (inner + width)), *hidden = staged + staged_size;
        float* results = hidden + places * inner;
        std::vector<LinearJob> jobs = expert_jobs(*gate_up, experts, assignment, staged, hidden);
        pool.run(int(jobs.size()), places * width, [&](int index, int) {
            jobs[index].activation = activation;
            gather_staged(gate_up->format.layout, all, &assignment.rows[assignment.shares[index].begin], jobs[index]);
        });
        multiply_all(pass.device, *gate_up, experts, jobs);

        jobs = expert_jobs(*down, experts, assignment, staged, results);
        pool.run(int(jobs.size()), places * inner, [&](int index, int) {
            jobs[index].input = hidden + size_t(assignment.shares[index].begin) * inner, jobs[index].input_stride = inner;
            for (int row = 0; row < jobs[index].rows; ++row) down->format.stage(jobs[index], row);
        });
        multiply_all(pass.device, *down, experts, jobs);

        pool.run(rows, places * width, [&](int row, int) {
            float* sum = output.row(row);
            std::fill_n(sum, width, 0.0f);
            for (const Choice& choice : std::span(&choices[size_t(row) * top_k], top_k))
                pass.device.kernels.pointwise({Pointwise::add_scaled, width, sum, results + size_t(choice.place) * width, choice.weight, {}, sum});
        });
    });
}

}  // namespace foredraft
