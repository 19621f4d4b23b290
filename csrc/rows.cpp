#include "rows.h"

#include <algorithm>

#include "check.h"

namespace foredraft {

constexpr size_t kMaxRows = 1 << 16;
constexpr size_t kMaxTable = 1 << 24;

std::vector<AttentionRow> Rows::checked(bool transient, int pages) const {
    const auto& tables = transient && !transient_tables.empty() ? transient_tables : this->tables;
    check(tokens.size() <= kMaxRows && outputs.size() <= kMaxRows, "a pass takes at most 65536 rows");
    for (size_t count : {positions.size(), sequences.size(), slots.size(), prefixes.size(), ancestor_slots.size()})
        check(count == tokens.size(), "every field needs one entry a row");
    for (int row : outputs) check(row >= 0 && row < size(), "an output is not a row of the pass");
    for (const std::vector<int>& table : tables) {
        check(table.size() <= kMaxTable, "a page table is too long");
        for (int page : table) check(page >= 0 && page < pages, "a page lies outside the cache");
    }

    std::vector<AttentionRow> result;
    for (int row = 0; row < size(); ++row) {
        check(sequences[row] >= 0 && size_t(sequences[row]) < tables.size(), "a row's sequence has no page table");
        const std::vector<int>&table = tables[sequences[row]], &ancestors = ancestor_slots[row];
        int capacity = int(table.size()) * kPage, prefix = prefixes[row];
        auto within = [&](int slot) { return slot >= 0 && slot < capacity; };
        check(within(slots[row]) && std::all_of(ancestors.begin(), ancestors.end(), within), "a slot has no page");
        check(prefix >= 0 && prefix + ancestors.size() >= 1 && prefix + ancestors.size() <= size_t(capacity),
              "a row must see at least one slot, and no more than its sequence has");
        int extent = prefix + int(ancestors.size());
        for (int slot : ancestors) extent = std::max(extent, slot + 1);
        result.push_back({table.data(), ancestors.data(), slots[row], prefix, int(ancestors.size()), extent, positions[row]});
    }
    return result;
}

std::vector<AttentionRow> up_to_own_slots(std::vector<AttentionRow> rows) {
    for (AttentionRow& row : rows) {
        int own = int(std::find(row.ancestors, row.ancestors + row.ancestor_count, row.slot) - row.ancestors);
        row.ancestor_count = std::min(row.ancestor_count, own + 1);
    }
    return rows;
}

}  // namespace foredraft
