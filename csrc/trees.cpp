// The operations on draft trees, which `TreeOps` in src/foredraft/ops/tree.py specifies.
//
// They work in place on Python's arrays, which hold indices into each other, so every access is checked.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

#include "check.h"

namespace nb = nanobind;
using namespace nb::literals;
using foredraft::check;

namespace {

constexpr float kLeastPathProb = 1e-30f;
constexpr int64_t kForced = -1, kAny = -1;

using Shape = std::initializer_list<int64_t>;

int64_t below(int64_t index, int64_t limit) {
    check(index >= 0 && index < limit, "an index of a tree is out of range");
    return index;
}

template <class T> bool has_type(const Py_buffer& view) {
    std::string_view format = view.format;
    if constexpr (std::is_same_v<T, int64_t>) return view.itemsize == 8 && (format == "l" || format == "q");
    return format == (std::is_same_v<T, bool> ? "?" : "f");
}

// A contiguous array of up to three dimensions. The buffer protocol opens one in a fraction of `nb::ndarray`'s time.
template <class T> class Table {
  public:
    Table(nb::handle source, Shape wanted) {
        Py_buffer& view = buffer_.view;
        int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (std::is_const_v<T> ? 0 : PyBUF_WRITABLE);
        if (PyObject_GetBuffer(source.ptr(), &view, flags) != 0) throw nb::python_error();
        check(has_type<std::remove_const_t<T>>(view), "an array of a tree has the wrong type");
        check(view.ndim == std::ssize(wanted), "an array of a tree has the wrong shape");
        for (size_t axis = 0; int64_t size : wanted) {
            shape[axis] = view.shape[axis];
            check(size == kAny || size == shape[axis], "an array of a tree has the wrong shape");
            ++axis;
        }
    }
    Table(nb::handle tuple, const char* field, Shape wanted) : Table(nb::getattr(tuple, field), wanted) {}
    Table(const Table&) = delete;

    T& operator()(int64_t i, int64_t j = 0, int64_t k = 0) const {
        int64_t index = (below(i, shape[0]) * shape[1] + below(j, shape[1])) * shape[2] + below(k, shape[2]);
        return static_cast<T*>(buffer_.view.buf)[index];
    }

    std::array<int64_t, 3> shape{1, 1, 1};

  private:
    struct Held {
        ~Held() { PyBuffer_Release(&view); }
        Py_buffer view{};
    } buffer_;
};

using Ints = Table<const int64_t>;
using Floats = Table<const float>;
using Mask = Table<const bool>;

struct Tree {
    explicit Tree(nb::handle source) : source(source), ancestors(source, "ancestors", {kAny, kAny, kAny}) {}
    template <class T = int64_t> Table<T> field(const char* name) const { return {source, name, {requests, columns}}; }

    nb::handle source;
    Table<int64_t> ancestors;
    int64_t requests = ancestors.shape[0], columns = ancestors.shape[1], depth = ancestors.shape[2];
};

int64_t count_expanded(const Table<int64_t>& orders, int64_t request) {
    int64_t count = 0;
    for (int64_t column = 0; column < orders.shape[1]; ++column) count += orders(request, column) >= 0;
    return count;
}

void rank_nodes(nb::handle tree, nb::handle limits_, nb::handle out) {
    Floats path_probs(tree, "path_probs", {kAny, kAny});
    int64_t requests = path_probs.shape[0], columns = path_probs.shape[1];
    Ints limits(limits_, {requests});
    Table<int64_t> ranked(out, "columns", {requests, kAny});
    int64_t ranks = ranked.shape[1];
    Table<float> ranked_probs(out, "path_probs", {requests, ranks});
    check(ranks <= columns, "a ranking cannot be longer than its tree");
    std::vector<uint64_t> keys;  // Positive floats sort as their bits do, and integers have no NaN to upset a sort.
    for (int64_t request = 0; request < requests; ++request) {
        keys.clear();
        for (int64_t column = 0; column < columns; ++column)
            if (float prob = path_probs(request, column); prob > 0)
                keys.push_back(uint64_t(~std::bit_cast<uint32_t>(prob)) << 32 | column);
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
    Ints ranked(ranking, "columns", {tree.requests, ranks}), max_depths(bounds, "depths", {tree.requests}),
        rows(bounds, "rows", {tree.requests}), slots(bounds, "slots", {tree.requests});
    Floats probs(ranking, "path_probs", {tree.requests, ranks});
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
    Ints ranked(ranking, "columns", {tree.requests, chosen.shape[1]});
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
    Ints offered(offered_, {kAny, kAny});
    int64_t count = offered.shape[0], width = offered.shape[1];
    Ints requests(frontier, "requests", {count}), nodes(frontier, "nodes", {count}), places(frontier, "places", {count}),
        classes(classes_, {count, 1});
    Floats probs(probs_, {count, width}), edges(rates_, "edges", {kAny}),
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
