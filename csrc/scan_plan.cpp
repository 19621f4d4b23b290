#include "scan_plan.h"

#include <algorithm>
#include <map>

#include "check.h"

namespace foredraft {

using States = std::vector<std::pair<int, int>>;

// The steps of the committed tokens, which are the first `length` on the path of the row `longest`.
static std::vector<ScanStep> trunk(const States& states, int longest, int length, int stored_states) {
    auto [start, place] = states.empty() ? std::pair{0, 0} : states[0];
    check(start >= 0 && start <= length, "a state lies beyond its sequence's committed tokens");
    std::vector<ScanStep> steps;
    for (int depth = start; depth < length; ++depth) steps.push_back({longest, depth, false, false, ~0, ~0});
    for (size_t index = 0; index < states.size(); ++index) {
        auto [end, state] = states[index];
        check(end == 0 || (state >= 0 && state < stored_states), "a state lies outside the cache");
        check(index == 0 || (end > start && end <= length), "a state to save lies outside the tokens that are scanned");
        if (index > 0) steps[end - start - 1].to = state;
    }
    for (size_t index = 0; index < steps.size(); ++index) steps[index].from = index ? steps[index - 1].to : start ? place : ~0;
    return steps;
}

// The draft tokens on the paths of some rows. Some of them may have been rows of an earlier pass.
struct Tree {
    struct Node {
        ScanStep step;
        std::map<int, int> children;  // from a slot to an index in `nodes`
    };
    std::vector<Node> nodes{1};  // the first stands for the last committed token

    void add(int row, const AttentionRow& path) {
        int node = 0;
        for (int i = 0; i < path.ancestor_count; ++i) {
            auto [child, is_new] = nodes[node].children.emplace(path.ancestors[i], int(nodes.size()));
            node = child->second;
            if (is_new) nodes.push_back({{row, path.prefix + i, false, false, 0, 0}, {}});
        }
        check(!nodes[node].step.is_row, "two rows of a recurrent layer have the same path");
        nodes[node].step.row = row;
        nodes[node].step.is_row = true;
    }

    // Appends the steps, given where the root's state is, and returns how many levels of scratch they use. A node's
    // last child takes over its level, since nothing needs the node's state after that.
    int walk(int root_place, std::vector<ScanStep>& steps) const {
        struct Visit { int node, from, level; };
        std::vector<Visit> pending;
        auto add_children = [&](int node, int place, int level) {
            for (auto [slot, child] : nodes[node].children)
                pending.push_back({child, place, level + (slot != nodes[node].children.begin()->first)});
        };
        int levels = 1;
        for (add_children(0, root_place, 0); !pending.empty();) {
            auto [node, from, level] = pending.back();
            pending.pop_back();
            const ScanStep& step = nodes[node].step;
            steps.push_back({step.row, step.depth, step.is_row, nodes[node].children.empty(), from, ~level});
            levels = std::max(levels, level + 1);
            add_children(node, ~level, level);
        }
        return levels;
    }
};

ScanPlan::ScanPlan(const Rows& rows, const std::vector<AttentionRow>& paths, int stored_states) {
    check(rows.states.empty() || rows.states.size() == rows.tables.size(), "every sequence needs a list of states");
    for (int begin = 0, end = 0; begin < rows.size(); begin = end) {
        int longest = begin;
        for (; end < rows.size() && rows.sequences[end] == rows.sequences[begin]; ++end)
            if (paths[end].prefix > paths[longest].prefix) longest = end;
        const States& states = rows.states.empty() ? States() : rows.states[rows.sequences[begin]];
        int length = paths[longest].prefix;
        std::vector<ScanStep> steps = trunk(states, longest, length, stored_states);
        int start = length - int(steps.size());

        Tree tree;
        for (int row = begin; row < end; ++row) {
            const AttentionRow& path = paths[row];
            if (path.ancestor_count) {
                check(path.prefix == length, "in a recurrent layer, draft tokens must follow all the committed ones");
                tree.add(row, path);
                continue;
            }
            check(path.prefix > start && !steps[path.prefix - 1 - start].is_row, "a row repeats one, or lies before its state");
            steps[path.prefix - 1 - start].row = row;
            steps[path.prefix - 1 - start].is_row = true;
        }
        int root_place = !steps.empty() ? steps.back().to : start ? states[0].second : ~0;
        if (tree.nodes.size() == 1) steps.back().is_leaf = root_place < 0;
        levels = std::max(levels, tree.walk(root_place, steps));
        most_steps = std::max(most_steps, int(steps.size()));
        sequences.push_back(std::move(steps));
    }
}

}  // namespace foredraft
