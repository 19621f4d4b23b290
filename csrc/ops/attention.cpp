// Records attention, and shares its work among the threads.
#include <algorithm>
#include <numeric>

#include "check.h"
#include "program.h"

namespace foredraft {

constexpr int kQueriesPerTask = 48;

int Program::attention(int qkv, int rope_table, int layer, AttentionSettings settings) {
    std::lock_guard lock(busy_);
    int kv_heads = cache_->layer(layer).kv_heads;
    check(kv_heads > 0, "the layer keeps no keys and values");
    int heads = checked(qkv).width / cache_->layer(layer).head_dim - (settings.writes ? 2 * kv_heads : 0);
    check(heads >= kv_heads && heads % kv_heads == 0 && heads <= 1024, "the queries do not suit the cache's shape");
    return record_attention(heads, qkv, rope_table, layer, std::move(settings));
}

void Program::write_kv(int keys_values, int rope_table, int layer, std::vector<float> key_norm, float eps) {
    std::lock_guard lock(busy_);
    AttentionSettings settings;
    settings.key_norm = std::move(key_norm), settings.eps = eps;
    record_attention(0, keys_values, rope_table, layer, std::move(settings));
}

int Program::record_attention(int heads, int qkv, int rope_table, int layer, AttentionSettings settings) {
    KVStore::Layer cache = cache_->layer(layer);
    int kv_heads = cache.kv_heads, head_dim = cache.head_dim, rope_dim = checked(rope_table).width, group = checked(qkv).groups;
    check(values_[qkv].width == (heads + (settings.writes ? 2 * kv_heads : 0)) * head_dim, "the input's heads do not suit the cache's shape");
    check(rope_dim <= head_dim && rope_dim % 2 == 0, "the RoPE table is odd, or wider than head_dim");
    bool outputs_only = group == kOutputs && !settings.writes;
    check((group == kRows || group == kAuxRows || outputs_only) && values_[rope_table].groups == group, "attention needs every row of one set");
    for (size_t size : {settings.query_norm.size(), settings.key_norm.size(), settings.value_norm.size()})
        check(size == 0 || size == size_t(head_dim), "a head norm's width is not head_dim");
    check(settings.sinks.empty() || settings.sinks.size() == size_t(heads), "every head needs one sink");
    check(settings.growth_period >= 1, "the period of the scores' growth must be positive");
    return record({heads * head_dim, group}, {qkv, rope_table}, [=, this](const Pass& pass, const Value& output) {
        const RowSet& set = pass.set(group);
        const std::vector<AttentionRow>& all = cache.window ? set.transient : set.paged;
        std::vector<AttentionRow> gathered;
        if (outputs_only)
            for (int row : set.rows.outputs) gathered.push_back(all[row]);
        AttentionJob job{.heads = heads,
                         .kv_heads = kv_heads,
                         .head_dim = head_dim,
                         .value_stride = cache.value_stride(),
                         .rows = outputs_only ? gathered.data() : all.data(),
                         .window = cache.window,
                         .qkv = values_[qkv].data,
                         .qkv_stride = values_[qkv].stride(),
                         .rope_table = values_[rope_table].data,
                         .rope_stride = values_[rope_table].stride(),
                         .rope_dim = rope_dim,
                         .query_norm = or_null(settings.query_norm),
                         .key_norm = or_null(settings.key_norm),
                         .value_norm = or_null(settings.value_norm),
                         .eps = settings.eps,
                         .scale = settings.scale,
                         .growth = settings.growth,
                         .growth_period = settings.growth_period,
                         .sinks = or_null(settings.sinks),
                         .cache = cache.data,
                         .head_size = cache.head_size(),
                         .output = output.data,
                         .output_stride = output.stride()};
        run_attention(pass.device, output.rows(pass), job, settings.writes);
    });
}

void Program::run_attention(Device& device, int rows, const AttentionJob& job, bool writes) {
    // A task is one key-value head of a run of one sequence's rows. With few heads, the rows are cut further so that the
    // threads get equal shares. With few rows too, the query heads that share a key-value head are split.
    int threads = device.pool.threads(), group = std::max(1, job.heads / job.kv_heads), extent = 0;
    int cuts = job.kv_heads < 4 * threads ? threads / std::gcd(threads, job.kv_heads) : 1;
    int most = std::max(1, std::min(kQueriesPerTask / group, (rows + cuts - 1) / cuts));
    std::vector<int> starts;
    for (int row = 0; row < rows; ++row) {
        if (row == 0 || job.rows[row].table != job.rows[row - 1].table || row - starts.back() == most)
            starts.push_back(row);
        extent = std::max(extent, job.rows[row].extent);
    }
    int runs = int(starts.size());
    starts.push_back(rows);

    if (writes)
        device.pool.run(runs * job.kv_heads, [&](int task, int) {
            device.kernels.store(job, starts[task % runs], starts[task % runs + 1], task / runs);
        });
    if (job.heads == 0) return;
    while (group % 2 == 0 && 2 * runs * (job.heads / group) <= threads) group /= 2;
    size_t share = align_up(attention_scratch(most * group, extent, job.value_stride), 4096);
    float* scratch = scratch_.reserve(share * threads);
    device.pool.run(runs * (job.heads / group), [&](int task, int thread) {
        device.kernels.attend(job, starts[task % runs], starts[task % runs + 1], task / runs * group, group, scratch + thread * share);
    });
}

}  // namespace foredraft
