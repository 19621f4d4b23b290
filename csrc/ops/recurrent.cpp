// Records the layers that carry a state. Like attention, each first writes every row to its slot, and then reads paths.
#include <algorithm>
#include <functional>

#include "check.h"
#include "program.h"

namespace foredraft {

static float* record_of(const Records& records, const AttentionRow& row) {
    return records.data + (size_t(row.table[row.slot / kPage]) * kPage + row.slot % kPage) * records.width;
}

static bool is_whole_set(int groups) { return groups == kRows || groups == kAuxRows; }

int Program::short_conv(int input, int layer, std::vector<float> kernel) {
    std::lock_guard lock(busy_);
    Records records = cache_->layer(layer).records;
    int width = int(records.width);
    check(checked(input).width == 3 * width && is_whole_set(values_[input].groups), "the input does not suit the layer's records");
    int taps = int(kernel.size() / width) - 1;
    check(kernel.size() % width == 0 && taps >= 1 && taps <= kMaxTaps, "the kernel needs between 1 and 8 taps, and a bias");
    return record({width, values_[input].groups}, {input}, [=, this](const Pass& pass, const Value& output) {
        const Value& in = values_[input];
        ShortConvJob job{width, taps, pass.set(in.groups).causal.data(), in.data, in.stride(), kernel.data(), records, output.data, output.stride()};
        int rows = output.rows(pass);
        pass.device.pool.run(rows, size_t(rows) * width, [&](int row, int) {
            std::transform(in.row(row), in.row(row) + width, in.row(row) + 2 * width, record_of(records, job.rows[row]), std::multiplies());
        });
        pass.device.pool.run(rows, size_t(rows) * width, [&](int row, int) { pass.device.kernels.short_conv(job, row); });
    });
}

int Program::gated_delta(int mixed, int controls, int layer, DeltaSettings settings) {
    std::lock_guard lock(busy_);
    KVStore::Layer cache = cache_->layer(layer);
    int heads = cache.state_heads, key_heads = settings.key_heads, width = heads * cache.value_dim;
    check(cache.state_size() > 0 && key_heads >= 1 && heads % key_heads == 0, "the key heads do not suit the layer's state");
    int channels = 2 * key_heads * cache.key_dim + width, taps = int(settings.kernel.size() / channels);
    check(checked(mixed).width == channels + width && checked(controls).width == 2 * heads && cache.record_width == channels + 2 * heads,
          "the inputs do not suit the layer's records");
    int group = values_[mixed].groups;
    check(is_whole_set(group) && values_[controls].groups == group, "a recurrent layer needs every row of one set");
    check(settings.kernel.size() % channels == 0 && taps >= 1 && taps <= kMaxTaps, "the kernel needs between 1 and 8 taps");
    check(settings.rates.size() == size_t(heads) && settings.dt_bias.size() == size_t(heads) && settings.norm.size() == size_t(cache.value_dim),
          "a vector does not suit the layer's heads");
    return record({width, group}, {mixed, controls}, [=, this](const Pass& pass, const Value& output) {
        const RowSet& set = pass.set(group);
        const ScanPlan& plan = set.scan ? *set.scan : set.scan.emplace(set.rows, set.causal, cache_->states);
        Pool& pool = pass.device.pool;
        pool.run(output.rows(pass), size_t(output.rows(pass)) * channels, [&](int row, int) {
            float* record = std::copy_n(values_[mixed].row(row), channels, record_of(cache.records, set.causal[row]));
            std::copy_n(values_[controls].row(row), 2 * heads, record);
        });
        DeltaJob job{.key_heads = key_heads,
                     .value_heads = heads,
                     .key_dim = cache.key_dim,
                     .value_dim = cache.value_dim,
                     .taps = taps,
                     .tiled = settings.tiled,
                     .rows = set.causal.data(),
                     .gates = values_[mixed].data + channels,
                     .gate_stride = values_[mixed].stride(),
                     .kernel = settings.kernel.data(),
                     .rates = settings.rates.data(),
                     .dt_bias = settings.dt_bias.data(),
                     .norm = settings.norm.data(),
                     .eps = settings.eps,
                     .records = cache.records,
                     .states = cache.states,
                     .output = output.data,
                     .output_stride = output.stride()};
        int sequences = int(plan.sequences.size());
        size_t share = align_up(scan_scratch(plan.most_steps, plan.levels, cache.key_dim, cache.value_dim), 4096);
        float* scratch = scratch_.reserve(share * pool.threads());
        pool.run(sequences * heads, [&](int task, int thread) {
            const std::vector<ScanStep>& steps = plan.sequences[task % sequences];
            pass.device.kernels.scan(job, steps.data(), int(steps.size()), task / sequences, scratch + thread * share);
        });
    });
}

}  // namespace foredraft
