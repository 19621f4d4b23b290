// Selecting, accepting and reviewing draft tokens, which `VerificationOps` in src/foredraft/ops/verification.py specifies.
#include <algorithm>
#include <vector>

#include "table.h"

using namespace foredraft;

namespace {

// Gives each request its share of the `total` likeliest nodes, in the first column of `sizes`. Returns the pass's rows.
int64_t share_rows(nb::handle ranking, size_t total, nb::handle sizes_) {
    FloatTable probs(ranking, "path_probs", {kAny, kAny});
    Table<int64_t> sizes(sizes_, {probs.shape[0], 2});
    std::vector<uint64_t> keys;
    for (int64_t request = 0; request < probs.shape[0]; ++request) {
        sizes(request, 0) = 0;
        for (int64_t rank = 1; rank < probs.shape[1] && probs(request, rank) > 0; ++rank)
            keys.push_back(likeliest_first(probs(request, rank), request));
    }
    total = std::min(total, keys.size());
    std::nth_element(keys.begin(), keys.begin() + total, keys.end());
    for (size_t index = 0; index < total; ++index) ++sizes(uint32_t(keys[index]), 0);
    return probs.shape[0] + total;
}

// Fills the other arrays of a `Selection`, and the second column of its `sizes`.
void list_rows(nb::handle tree_, nb::handle ranking, nb::handle last_tokens_, nb::handle out) {
    Tree tree(tree_);
    auto tree_tokens = tree.field("tokens"), tree_parents = tree.field("parents"), tree_depths = tree.field("depths");
    IntTable ranked(ranking, "columns", {tree.requests, kAny}), last_tokens(last_tokens_, {tree.requests});
    Table<bool> real(out, "real", {kAny});
    int64_t rows = real.shape[0], row = 0;
    Table<int64_t> requests(out, "requests", {rows}), places(out, "places", {rows}), tokens(out, "tokens", {rows}),
        depths(out, "depths", {rows}), parents(out, "parents", {rows}), ancestors(out, "ancestors", {rows, tree.depth}),
        path_tokens(out, "path_tokens", {rows, tree.depth}), sizes(out, "sizes", {tree.requests, 2});
    std::vector<int64_t> places_by_column(tree.columns);
    auto place_of = [&](int64_t column) -> int64_t& { return places_by_column[below(column, tree.columns)]; };
    for (int64_t request = 0; request < tree.requests; ++request) {
        sizes(request, 1) = 0;
        for (int64_t place = 0; place <= sizes(request, 0); ++place, ++row) {
            int64_t node = ranked(request, place);
            real(row) = true;
            requests(row) = request;
            places(row) = place_of(node) = place;
            tokens(row) = place ? tree_tokens(request, node) : last_tokens(request);
            depths(row) = tree_depths(request, node);
            parents(row) = place ? row - place + place_of(tree_parents(request, node)) : -1;
            sizes(request, 1) = std::max(sizes(request, 1), depths(row));
            for (int64_t level = 0; level < tree.depth; ++level) {
                int64_t ancestor = tree.ancestors(request, node, level);
                ancestors(row, level) = place_of(ancestor);
                path_tokens(row, level) = ancestor ? tree_tokens(request, ancestor) : -1;
            }
        }
    }
    check(row == rows, "the selection must have an entry for each row");
}

void accept_rows(nb::handle selection, nb::handle drawn_, nb::handle out) {
    IntTable drawn(drawn_, {kAny});
    int64_t rows = drawn.shape[0];
    IntTable requests(selection, "requests", {rows}), tokens(selection, "tokens", {rows}),
        depths(selection, "depths", {rows}), parents(selection, "parents", {rows});
    Table<bool> mask(out, "mask", {rows});
    Table<int64_t> paths(out, "paths", {kAny, kAny}), path_tokens(out, "tokens", {paths.shape[0], paths.shape[1]}),
        counts(out, "counts", {paths.shape[0]});
    for (int64_t request = 0; request < paths.shape[0]; ++request)
        for (int64_t level = 0; level < paths.shape[1]; ++level) paths(request, level) = path_tokens(request, level) = -1;
    for (int64_t row = 0; row < rows; ++row) {
        int64_t request = requests(row), parent = parents(row);
        mask(row) = parent < 0 || (mask(below(parent, row)) && drawn(parent) == tokens(row));
        if (!mask(row)) continue;
        paths(request, depths(row)) = row;
        path_tokens(request, depths(row)) = drawn(row);
        counts(request) = depths(row);
    }
}

// Fills `judged`, `hits` and `chain_probs`, which must begin as zeros.
void review_nodes(nb::handle tree_, nb::handle drawn_, nb::handle out) {
    Tree tree(tree_);
    auto tokens = tree.field("tokens"), parents = tree.field("parents"), depths = tree.field("depths"),
         first_choices = tree.field("first_choices");
    auto path_probs = tree.field<float>("path_probs");
    IntTable drawn(drawn_, {tree.requests, 1 + tree.depth});
    Table<bool> judged(out, "judged", {tree.requests, tree.columns}), hits(out, "hits", {tree.requests, tree.columns});
    Table<float> chain_probs(out, "chain_probs", {tree.requests, tree.depth});
    for (int64_t request = 0; request < tree.requests; ++request)
        for (int64_t column = 0; column < tree.columns; ++column) {
            int64_t depth = below(depths(request, column), 1 + tree.depth), parent = parents(request, column);
            hits(request, column) = !depth || tokens(request, column) == drawn(request, depth - 1);
            if (!depth) continue;
            bool follows_hits = !parent || (judged(request, below(parent, column)) && hits(request, parent));
            judged(request, column) = follows_hits && drawn(request, depth - 1) >= 0;
            int64_t level = 0;
            while (level < depth && first_choices(request, tree.ancestors(request, column, level)) == 1) ++level;
            if (level == depth) chain_probs(request, depth - 1) = path_probs(request, column);
        }
}

}  // namespace

void bind_verification(nb::module_& module) {
    module.def("share_rows", share_rows);
    module.def("list_rows", list_rows);
    module.def("accept_rows", accept_rows);
    module.def("review_nodes", review_nodes);
}
