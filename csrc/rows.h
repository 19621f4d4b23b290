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

    int size() const { return int(tokens.size()); }

    // Checks every index but the tokens against a cache of `pages` pages. The result points into these rows.
    std::vector<AttentionRow> checked(int pages) const;
};

}  // namespace foredraft
