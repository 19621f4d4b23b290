// Cutting rows into tiles whose accumulators fit the registers.
#pragma once

#include "simd.h"

namespace foredraft {
namespace {

// Calls `body.operator()<rows>()`, turning a count between Least and Most into a constant.
template <int Most, int Least = 1, class Body> INLINE void with_constant(int rows, Body body) {
    if constexpr (Most > Least)
        if (rows < Most) return with_constant<Most - 1, Least>(rows, body);
    body.template operator()<Most>();
}

// The fewest tiles of at most Most rows, as even as they can be.
template <int Most, int Least = 1> struct Tiles {
    int count, small, larger;  // the first `larger` tiles have `small + 1` rows

    explicit Tiles(int rows) : count((rows + Most - 1) / Most), small(rows / count), larger(rows % count) {}

    // Calls `body.operator()<rows>(first_row)` for each tile.
    template <class Body> INLINE void each(Body body) const {
        for (int tile = 0, first = 0; tile < count; ++tile) {
            int rows = small + (tile < larger);
            with_constant<Most, Least>(rows, [&]<int Rows>() { body.template operator()<Rows>(first); });
            first += rows;
        }
    }
};

// The same for more than Streamed rows. The tiles that so many rows never need are not compiled.
template <int Most, int Streamed> using LargeTiles = Tiles<Most, lesser(Streamed + 1, (Most + 1) / 2)>;

}  // namespace
}  // namespace foredraft
