// The input of one pass. The fields are those of `foredraft.ops.rows.Rows`.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace foredraft {

struct Rows {
    std::vector<int> tokens, positions, sequences, slots, prefixes;
    std::vector<std::vector<int>> ancestor_slots, tables;
    std::vector<int> outputs;
    std::span<const float> input_embeds;
    std::vector<std::vector<int>> transient_tables;
    std::vector<std::vector<std::pair<int, int>>> states;
    std::vector<int> blocks;

    int size() const { return int(tokens.size()); }

    // Checks the rows, and their ordinary or their transient tables against a cache of `pages` such pages. The result
    // points into these rows.
    std::vector<AttentionRow> checked(bool transient, int pages) const;
};

// The rows with each path cut after the row's own slot, which turns a block into a chain.
std::vector<AttentionRow> up_to_own_slots(std::vector<AttentionRow> rows);

}  // namespace foredraft
