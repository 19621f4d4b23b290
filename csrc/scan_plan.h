// The order in which a recurrent layer visits the tokens of a pass.
//
// A sequence's scan starts from a stored state, replays the committed tokens since then from their records, and then
// walks its draft tree depth first. Only a fork costs a second copy of the state, and only in the scratch.
#pragma once

#include <vector>

#include "rows.h"

namespace foredraft {

struct ScanPlan {
    // `paths` are the checked rows, and `states` is the number of states in the cache.
    ScanPlan(const Rows& rows, const std::vector<AttentionRow>& paths, int states);

    std::vector<std::vector<ScanStep>> sequences;
    int most_steps = 0, levels = 1;
};

}  // namespace foredraft
