// The operations on draft trees, which `TreeOps` in src/foredraft/ops/tree.py specifies.
#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "table.h"

using namespace nanobind::literals;
using namespace foredraft;

namespace {

constexpr float kLeastPathProb = 1e-30f;
constexpr int64_t kForced = -1;

int64_t count_expanded(const Table<int64_t>& orders, int64_t request) {
    int64_t count = 0;
    for (int64_t column = 0; column < orders.shape[1]; ++column) count += orders(request, column) >= 0;
    return count;
}

void rank_nodes(nb::handle tree, nb::handle limits_, nb::handle out) {
    FloatTable path_probs(tree, "path_probs", {kAny, kAny});
    int64_t requests = path_probs.shape[0], columns = path_probs.shape[1];
    IntTable limits(limits_, {requests});
    Table<int64_t> ranked(out, "columns", {requests, kAny});
    int64_t ranks = ranked.shape[1];
    Table<float> ranked_probs(out, "path_probs", {requests, ranks});
    check(ranks <= columns, "a ranking cannot be longer than its tree");
    std::vector<uint64_t> keys;
    for (int64_t request = 0; request < requests; ++request) {
        keys.clear();
        for (int64_t column = 0; column < columns; ++column)
            if (float prob = path_probs(request, column); prob > 0) keys.push_back(likeliest_first(prob, column));
        auto last = keys.begin() + std::min<int64_t>(ranks, std::ssize(keys));
        std::nth_element(keys.begin(), last, keys.end());
        std::sort(keys.begin(), last);
        for (int64_t column = 0; std::ssize(keys) < ranks && column < columns; ++column)
            if (!(path_probs(request, column) > 0)) keys.push_back(column);
        for (int64_t rank = 0; rank < ranks; ++rank) {
            int64_t column = ranked(request, rank) = uint32_t(keys.at(rank));
            ranked_probs(request, rank) = rank <= limits(request) ? path_probs(request, column) : 0;
        }
    }
}

void mark_expandable(nb::handle tree_, nb::handle ranking, nb::handle bounds, int width, nb::handle covered_,
                     nb::handle starts_, nb::handle out) {
    Tree tree(tree_);
    auto parents = tree.field("parents"), depths = tree.field("depths"), orders = tree.field("orders");
    Table<bool> chosen(out, {tree.requests, kAny});
    int64_t ranks = chosen.shape[1];
    IntTable ranked(ranking, "columns", {tree.requests, ranks}), max_depths(bounds, "depths", {tree.requests}),
        rows(bounds, "rows", {tree.requests}), slots(bounds, "slots", {tree.requests});
    FloatTable probs(ranking, "path_probs", {tree.requests, ranks});
    std::optional<Mask> covered, starts;
    if (!covered_.is_none()) covered.emplace(covered_, Shape{tree.requests, tree.columns});
    if (!starts_.is_none()) starts.emplace(starts_, Shape{tree.requests, tree.columns});
    bool needs_parents = bool(nb::bool_(bounds.attr("needs_parents")));
    for (int64_t request = 0; request < tree.requests; ++request) {
        int64_t expanded = count_expanded(orders, request), count = 0;
        for (int64_t rank = 0; rank < std::min(ranks, rows(request)) && probs(request, rank) > 0; ++rank) {
            if (count >= width || expanded + count >= slots(request)) break;
            int64_t node = ranked(request, rank), parent = std::max<int64_t>(parents(request, node), 0);
            bool is_open = orders(request, node) < 0 && depths(request, node) < max_depths(request);
            bool is_ready = !needs_parents || (starts ? (*starts)(request, node) : orders(request, parent) >= 0);
            count += chosen(request, rank) = is_open && is_ready && (!covered || (*covered)(request, node));
        }
    }
}

// Fills the arrays of a `Frontier`, in its order: [7, nodes] and [2, nodes, depth]. Returns its `most`.
int64_t take_nodes(nb::handle tree_, nb::handle ranking, nb::handle chosen_, int first_output, nb::handle fields_,
                   nb::handle paths_) {
    Tree tree(tree_);
    auto tokens = tree.field("tokens"), parents = tree.field("parents"), depths = tree.field("depths"),
         orders = tree.field("orders"), outputs = tree.field("outputs");
    Mask chosen(chosen_, {tree.requests, kAny});
    IntTable ranked(ranking, "columns", {tree.requests, chosen.shape[1]});
    Table<int64_t> fields(fields_, {7, kAny}), paths(paths_, {2, fields.shape[1], tree.depth});
    int64_t entry = 0, most = 0;
    for (int64_t request = 0; request < tree.requests; ++request) {
        int64_t expanded = count_expanded(orders, request), place = 0;
        for (int64_t rank = 0; rank < chosen.shape[1]; ++rank) {
            if (!chosen(request, rank)) continue;
            int64_t node = ranked(request, rank), parent = std::max<int64_t>(parents(request, node), 0);
            orders(request, node) = expanded + place;
            outputs(request, node) = first_output + entry;
            std::array values{request, node, place, tokens(request, node), depths(request, node), expanded + place,
                              outputs(request, parent)};
            for (int field = 0; int64_t value : values) fields(field++, entry) = value;
            for (int64_t level = 0; level < tree.depth; ++level) {
                int64_t ancestor = tree.ancestors(request, node, level);
                paths(0, entry, level) = ancestor ? tokens(request, ancestor) : -1;
                paths(1, entry, level) = ancestor ? std::max<int64_t>(orders(request, ancestor), 0) : 0;
            }
            ++entry;
            most = std::max(most, ++place);
        }
    }
    check(entry == fields.shape[1], "the frontier must have an entry for each chosen node");
    return most;
}

void expand_nodes(nb::handle tree_, nb::handle frontier, nb::handle offered_, nb::handle probs_, nb::handle classes_,
                  nb::handle rates_, int first_column, int round_number, bool merges) {
    Tree tree(tree_);
    auto tokens = tree.field("tokens"), parents = tree.field("parents"), depths = tree.field("depths"),
         rate_ids = tree.field("rate_ids"), first_choices = tree.field("first_choices"), hints = tree.field("hints"),
         agreements = tree.field("agreements");
    auto path_probs = tree.field<float>("path_probs"), accept_probs = tree.field<float>("accept_probs");
    IntTable offered(offered_, {kAny, kAny});
    int64_t count = offered.shape[0], width = offered.shape[1];
    IntTable requests(frontier, "requests", {count}), nodes(frontier, "nodes", {count}),
        places(frontier, "places", {count}), classes(classes_, {count, 1});
    FloatTable probs(probs_, {count, width}), edges(rates_, "edges", {kAny}),
        rates(rates_, "accept_probs", {kAny, kAny, edges.shape[0] + 1});

    std::vector<int64_t> children;  // those that the node has already
    auto add = [&](int64_t entry, int64_t choice, int64_t token, float prob, int64_t agreement) {
        int64_t request = requests(entry), node = nodes(entry), kind = classes(entry), bin = 0;
        int64_t column = first_column + below(places(entry), tree.columns) * (width + merges) + choice;
        for (int64_t child : children)
            if (tokens(request, child) == token) column = child;
        while (bin < edges.shape[0] && !(prob < edges(bin))) ++bin;
        int64_t depth = below(depths(request, node), tree.depth);
        accept_probs(request, column) = rates(kind, agreement, bin);
        rate_ids(request, column) = (kind * rates.shape[1] + agreement) * rates.shape[2] + bin;
        tokens(request, column) = token;
        parents(request, column) = node;
        depths(request, column) = depth + 1;
        for (int64_t level = 0; level <= depth; ++level)
            tree.ancestors(request, column, level) = level < depth ? tree.ancestors(request, node, level) : column;
        if (choice == 0) first_choices(request, column) = round_number;
    };
    for (int64_t entry = 0; entry < count; ++entry) {
        int64_t request = requests(entry), node = below(nodes(entry), tree.columns);
        int64_t hint = merges ? hints(request, node) : -1, agreement = merges ? agreements(request, node) : 0;
        if (agreement == kForced) continue;
        children.clear();
        for (int64_t column = node + 1; merges && column < first_column; ++column)
            if (parents(request, column) == node) children.push_back(column);
        bool offers_hint = false;
        for (int64_t choice = 0; choice < width; ++choice) {
            int64_t token = offered(entry, choice);
            if (token >= 0) add(entry, choice, token, probs(entry, choice), token == hint ? agreement : 0);
            offers_hint |= token == hint;
        }
        if (hint >= 0 && !offers_hint) add(entry, width, hint, 0, agreement);
    }
    // A merge changes the probabilities below a node too. A parent's column comes first, so one sweep finds them all.
    for (int64_t request = 0; request < tree.requests; ++request)
        for (int64_t column = merges ? 1 : first_column; column < tree.columns; ++column)
            if (int64_t parent = parents(request, column); parent >= 0)
                path_probs(request, column) =
                    std::max(path_probs(request, parent) * accept_probs(request, column), kLeastPathProb);
}

}  // namespace

void bind_trees(nb::module_& module) {
    module.def("rank_nodes", rank_nodes);
    module.def("mark_expandable", mark_expandable, "tree"_a, "ranking"_a, "bounds"_a, "width"_a, "covered"_a.none(),
               "starts"_a.none(), "out"_a);
    module.def("take_nodes", take_nodes);
    module.def("expand_nodes", expand_nodes);
}
