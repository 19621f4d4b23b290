// Which slots the queries of an attention task see in one chunk of their paths.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace foredraft {
namespace {

constexpr int kBlockSlots = 64;  // Scores are computed, and weights rounded, in blocks of so many.
static_assert(kChunkSlots % kBlockSlots == 0 && kBlockSlots <= kValueAlign);

// The part of a row's path that lies in one chunk: the slots from the chunk's start up to `prefix`, and then `ancestors`.
struct PathPart {
    const int32_t* ancestors;
    int prefix, ancestor_count;
    int start;  // the index on the path at which the window begins, within this part

    PathPart(const AttentionJob& job, const AttentionRow& row, int chunk) {
        int low = chunk * kChunkSlots, high = low + kChunkSlots;
        auto ancestors_before = [&](int index) { return lesser(greater(index - row.prefix, 0), row.ancestor_count); };
        ancestors = row.ancestors + ancestors_before(low);
        ancestor_count = ancestors_before(high) - ancestors_before(low);
        prefix = lesser(greater(row.prefix, low), high);
        start = lesser(greater(window_start(job, row), low), end());
    }

    int end() const { return prefix + ancestor_count; }
};

// A task's queries in one chunk, and their scores. Query (row - task.begin) * task.group + member is one head of one row.
struct Chunk {
    const AttentionJob& job;
    const AttentionTask& task;
    int index, count;
    int earliest, shared;  // No window starts before the first, and every row's prefix reaches the second.
    int longest = 0;       // the longest prefix
    int first, extent = 0;  // All slots and indices on paths lie between these. `first` starts a block.
    size_t stride;
    float* scores;  // [count][stride]: the scores by slot, which the softmax turns into weights by index on the path

    Chunk(const AttentionJob& job, const AttentionTask& task, int index, float* scores)
        : job(job), task(task), index(index), count((task.end - task.begin) * task.group), scores(scores) {
        earliest = shared = first = (index + 1) * kChunkSlots;
        for (int query = 0; query < count; query += task.group) {
            PathPart part = part_of(query);
            shared = lesser(shared, part.prefix), longest = greater(longest, part.prefix);
            earliest = lesser(earliest, lesser(shared, part.start));
            extent = greater(extent, part.end());
            for (int i = 0; i < part.ancestor_count; ++i)
                first = lesser(first, part.ancestors[i]), extent = greater(extent, part.ancestors[i] + 1);
        }
        first = lesser(first, earliest) / kBlockSlots * kBlockSlots;
        stride = round_up(extent - first, kBlockSlots) + kLanes;
    }

    PathPart part_of(int query) const { return PathPart(job, job.rows[task.begin + query / task.group], index); }
    float* at(int query, int slot) const { return scores + query * stride + (slot - first); }
};

}  // namespace
}  // namespace foredraft
