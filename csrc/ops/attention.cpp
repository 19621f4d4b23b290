// Records attention, and shares its work among the threads.
#include <algorithm>
#include <numeric>
#include <utility>

#include "check.h"
#include "program.h"

namespace foredraft {

constexpr int kQueriesPerTask = 48;
constexpr int kFewRows = 32;  // a larger pass has enough tasks without sharing out its chunks, whose results take memory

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
                         .writes = settings.writes,
                         .queries = staged_.reserve(size_t(output.rows(pass)) * heads * cache.value_stride()),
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
                         .layout = cache.layout(),
                         .output = output.data,
                         .output_stride = output.stride()};
        run_attention(pass.device, output.rows(pass), job);
    });
}

// A task for rows [begin, end), without its heads.
static AttentionTask task_for(const AttentionJob& job, int begin, int end) {
    int start = window_start(job, job.rows[begin]), length = 0;
    for (const AttentionRow& row : std::span(job.rows + begin, job.rows + end))
        start = std::min(start, window_start(job, row)), length = std::max(length, row.prefix + row.ancestor_count);
    return {begin, end, 0, 0, start / kChunkSlots, (length + kChunkSlots - 1) / kChunkSlots};
}

// Cuts the rows into runs that each belong to one sequence, and have at most `most` rows.
static std::vector<AttentionTask> runs_of(const AttentionJob& job, int rows, int most) {
    std::vector<AttentionTask> runs;
    for (int begin = 0, row = 1; row <= rows; ++row)
        if (row == rows || job.rows[row].table != job.rows[begin].table || row - begin == most)
            runs.push_back(task_for(job, std::exchange(begin, row), row));
    return runs;
}

static int most_chunks(const std::vector<AttentionTask>& runs) {
    int most = 1;
    for (const AttentionTask& run : runs) most = std::max(most, run.end_chunk - run.first_chunk);
    return most;
}

void Program::run_attention(Device& device, int rows, const AttentionJob& job) {
    // A task is one key-value head of a run of rows. With few heads, the threads share out the chunks of a long context,
    // and the rows are cut further so that they get equal shares. If a thread would still be idle, the query heads that
    // share a key-value head are split.
    Pool& pool = device.pool;
    int threads = pool.threads(), whole_group = std::max(1, job.heads / job.kv_heads), group = whole_group;
    bool shares_chunks = threads > 1 && job.kv_heads < 4 * threads && rows <= kFewRows;
    int chunks = shares_chunks ? most_chunks(runs_of(job, rows, rows)) : 1, pieces = job.kv_heads * chunks;
    int cuts = pieces < 4 * threads ? threads / std::gcd(threads, pieces) : 1;
    int most = std::max(1, std::min(kQueriesPerTask / group, (rows + cuts - 1) / cuts));
    std::vector<AttentionTask> runs = runs_of(job, rows, most);
    int count = int(runs.size()), extent = 0;

    pool.run(count * job.kv_heads, [&](int task, int) {
        device.kernels.prepare(job, runs[task % count].begin, runs[task % count].end, task / count);
    });
    if (job.heads == 0) return;
    while (group > 1 && (whole_group % group != 0 || count * pieces * (whole_group / group) < threads)) --group;
    auto task_at = [&](int index) {
        AttentionTask task = runs[index % count];
        task.first_head = index / count * group, task.group = group;
        return task;
    };

    for (int row = 0; row < rows; ++row) extent = std::max(extent, job.rows[row].extent);
    int tasks = count * (job.heads / group);
    size_t share = align_up(attention_scratch(most * group, extent, job.value_stride), 4096);
    size_t room = chunks > 1 ? chunks * chunk_result_size(most * group, job.value_stride) : 0;  // for one task's results
    float *scratch = scratch_.reserve(share * threads + room * tasks), *results = scratch + share * threads;
    if (room)
        pool.run(tasks * chunks, [&](int index, int thread) {
            AttentionTask task = task_at(index / chunks);
            int chunk = index % chunks;
            float* result = results + index / chunks * room + chunk * chunk_result_size((task.end - task.begin) * group, job.value_stride);
            if (task.first_chunk + chunk < task.end_chunk)
                device.kernels.attend_chunk(job, task, task.first_chunk + chunk, result, scratch + thread * share);
        });
    pool.run(tasks, [&](int index, int thread) {
        device.kernels.attend(job, task_at(index), room ? results + index * room : nullptr, scratch + thread * share);
    });
}

}  // namespace foredraft
