"""The operations of `ops.tree.TreeOps`. Each is one launch, with one program for each request.

Sizes are given at run time and walked in tiles, so that few variants are compiled. A program's threads see each other's
stores to global memory only after `tl.debug_barrier`.
"""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels.launch import ALL_REGISTERS
from foredraft.ops.tree import FORCED, LEAST_PATH_PROB, Bounds, Candidates, Frontier, RateTable, Tree, TreeOps

_FORCED, _LEAST_PATH_PROB = tl.constexpr(FORCED), tl.constexpr(LEAST_PATH_PROB)
ROWS, LANES = tl.constexpr(32), tl.constexpr(16)
"""A tile has so many nodes, and for each so many depths, or entries of whatever else it searches."""
_BLOCK = tl.constexpr(256)


class CudaTreeOps(TreeOps):
    def frontier(
        self,
        tree: Tree,
        bounds: Bounds,
        *,
        width: int,
        first_output: int,
        covered: torch.Tensor | None = None,
        starts: torch.Tensor | None = None,
    ) -> Frontier:
        count, columns, depth = tree.ancestors.shape
        width = min(width, bounds.most_rows, columns)
        fields, paths = tree.tokens.new_empty((7, count * width)), tree.tokens.new_empty((2, count * width, depth))
        frontier = Frontier._make((*fields, *paths, fields.new_empty(count * width, dtype=torch.bool), width))
        covered, starts = (None if mask is None else mask.contiguous() for mask in (covered, starts))
        _frontier[count,](
            tree.tokens, tree.parents, tree.depths, tree.ancestors, tree.path_probs, tree.orders, tree.outputs,
            bounds.depths.contiguous(), bounds.rows.contiguous(), bounds.slots.contiguous(), covered, starts,
            *frontier, columns, depth, first_output, int(bounds.needs_parents), **_whole_tree(columns),
        )  # fmt: skip
        return frontier

    def expand(
        self,
        tree: Tree,
        frontier: Frontier,
        candidates: Candidates,
        rates: RateTable,
        *,
        first_column: int,
        round_number: int,
        merges: bool,
    ) -> None:
        (count, columns, depth), (tokens, probs, classes) = tree.ancestors.shape, candidates
        assert first_column + frontier.most * (tokens.shape[1] + merges) <= columns
        classes, one_class = (None, classes) if isinstance(classes, int) else (classes.contiguous(), 0)
        _expand[count,](
            tree.tokens, tree.parents, tree.depths, tree.ancestors, tree.path_probs, tree.accept_probs, tree.rate_ids,
            tree.first_choices, tree.hints, tree.agreements, frontier.nodes, frontier.real, tokens.contiguous(),
            probs.contiguous(), classes, rates.edges, rates.accept_probs, columns, depth, frontier.most,
            tokens.shape[1], one_class, *rates.accept_probs.shape[1:], first_column, round_number, MERGES=merges,
        )  # fmt: skip


def _whole_tree(columns: int) -> dict[str, int]:
    """The launch arguments for a kernel that holds a value for each column in its registers."""
    block = max(_BLOCK.value, triton.next_power_of_2(columns))
    return {"COLUMNS": block, "num_warps": min(8, block // 128)} | ALL_REGISTERS


@triton.jit
def rank_keys(probs, index):
    """Numbers that sort as the probabilities do, with the lower index above in a tie. Those of 0 are not positive."""
    return (probs.to(tl.int32, bitcast=True).to(tl.int64) << 32) - index


@triton.jit
def _column_of(key):
    return -key & 0x7FFFFFFF


@triton.jit(
    do_not_specialize=[
        *("out_nodes", "out_places", "out_tokens", "out_depths", "out_orders", "out_parent_outputs", "out_path_orders"),
        *("width", "columns", "depth", "first_output", "needs_parents"),
    ]
)
def _frontier(
    tokens, parents, depths, ancestors, path_probs, orders, outputs, max_depths, rows, slots, covered, starts,
    out_requests, out_nodes, out_places, out_tokens, out_depths, out_orders, out_parent_outputs, out_path_tokens,
    out_path_orders, out_real, width, columns, depth, first_output, needs_parents, COLUMNS: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    top, first, column = request * columns, request * width, tl.arange(0, COLUMNS)
    tokens, parents, depths, orders, outputs = tokens + top, parents + top, depths + top, orders + top, outputs + top
    inside = column < columns
    is_expanded = tl.load(orders + column, inside, other=-1) >= 0
    is_open = ~is_expanded & (tl.load(depths + column, inside, other=0) < tl.load(max_depths + request))
    if covered is not None:
        is_open &= tl.load(covered + top + column, inside, other=0) != 0
    if starts is None:
        is_ready = tl.load(orders + tl.maximum(tl.load(parents + column, inside, other=0), 0)) >= 0
    else:
        is_ready = tl.load(starts + top + column, inside, other=0) != 0
    keys = rank_keys(tl.load(path_probs + top + column, inside, other=0.0), column)
    waiting = tl.where(is_open & (is_ready | (needs_parents == 0)), keys, 0)
    expanded, own_rows, own_slots = tl.sum(is_expanded.to(tl.int32)), tl.load(rows + request), tl.load(slots + request)
    tl.debug_barrier()

    for place in range(width):
        best = tl.max(waiting)
        is_real = (best > 0) & (tl.sum((keys > best).to(tl.int32)) < own_rows) & (expanded + place < own_slots)
        chosen = tl.where(is_real, _column_of(best), 0)
        tl.store(out_nodes + first + place, chosen)
        tl.store(out_real + first + place, is_real)
        tl.store(orders + chosen, expanded + place, is_real)
        tl.store(outputs + chosen, first_output + first + place, is_real)
        waiting = tl.where(waiting == best, 0, waiting)
    tl.debug_barrier()

    for start in range(0, width, ROWS):
        places = start + tl.arange(0, ROWS)[:, None]
        entry, listed = first + places, places < width
        node = tl.load(out_nodes + entry, listed, other=0)
        tl.store(out_requests + entry, request, listed)
        tl.store(out_places + entry, places, listed)
        tl.store(out_tokens + entry, tl.load(tokens + node), listed)
        tl.store(out_depths + entry, tl.load(depths + node), listed)
        tl.store(out_orders + entry, tl.maximum(tl.load(orders + node), 0), listed)
        tl.store(out_parent_outputs + entry, tl.load(outputs + tl.maximum(tl.load(parents + node), 0)), listed)
        for above in range(0, depth, LANES):
            level = above + tl.arange(0, LANES)[None, :]
            at, mask = entry * depth + level, listed & (level < depth)
            ancestor = tl.load(ancestors + (top + node) * depth + level, mask, other=0)
            tl.store(out_path_tokens + at, tl.load(tokens + ancestor, ancestor > 0, other=-1), mask)
            tl.store(out_path_orders + at, tl.maximum(tl.load(orders + ancestor, ancestor > 0, other=0), 0), mask)


@triton.jit(
    do_not_specialize=[
        *("nodes", "offered", "offered_probs", "classes", "columns", "depth", "most", "width", "one_class", "kinds"),
        *("bins", "first_column", "round_number"),
    ]
)
def _expand(
    tokens, parents, depths, ancestors, path_probs, accept_probs, rate_ids, first_choices, hints, agreements,
    nodes, real, offered, offered_probs, classes, edges, rates,
    columns, depth, most, width, one_class, kinds, bins, first_column, round_number, MERGES: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    top, lanes, children = request * columns, tl.arange(0, LANES)[None, :], width + MERGES
    tokens, parents, depths, ancestors = tokens + top, parents + top, depths + top, ancestors + top * depth
    path_probs, accept_probs = path_probs + top, accept_probs + top
    for start in range(0, most * children, ROWS):
        child = start + tl.arange(0, ROWS)[:, None]
        entry, choice = request * most + tl.minimum(child // children, most - 1), child % children
        node, is_real = tl.load(nodes + entry), (tl.load(real + entry) != 0) & (child < most * children)
        token = tl.load(offered + entry * width + choice, choice < width, other=-1)
        prob = tl.load(offered_probs + entry * width + choice, choice < width, other=0.0)
        column, rate_id = first_column + child, tl.zeros_like(node) + one_class
        if classes is not None:
            rate_id = tl.load(classes + entry)
        rate_id *= kinds
        if MERGES:
            hint, agreement = tl.load(hints + top + node), tl.load(agreements + top + node)
            token = tl.where(choice < width, token, hint)
            for before in range(0, width, LANES):
                others = tl.load(offered + entry * width + before + lanes, before + lanes < width, other=-1)
                token = tl.where((choice == width) & (count_along_rows(others == hint) > 0), -1, token)
            is_real &= agreement != _FORCED
            rate_id += tl.where(token == hint, agreement, 0)
            for before in range(0, first_column, 4 * LANES):
                known = before + tl.arange(0, 4 * LANES)[None, :]
                is_same = tl.load(parents + known, known < first_column, other=-1) == node
                is_same &= tl.load(tokens + known, known < first_column, other=-1) == token
                found = tl.max(tl.where(is_same, known, 0), 1, keep_dims=True)
                column = tl.where(found > 0, found, column)
        is_real &= token >= 0
        rate_id *= bins
        for before in range(0, bins - 1, LANES):
            is_edge = before + lanes < bins - 1
            rate_id += count_along_rows(is_edge & ~(prob < tl.load(edges + before + lanes, is_edge, other=0.0)))

        accept_prob, own_depth = tl.load(rates + rate_id, is_real, other=0.0), tl.load(depths + node)
        tl.store(accept_probs + column, accept_prob, is_real)
        tl.store(rate_ids + top + column, rate_id, is_real)
        tl.store(first_choices + top + column, round_number, is_real & (choice == 0))
        is_new = is_real & (column >= first_column)  # Other threads are reading the older columns.
        tl.store(tokens + column, token, is_new)
        tl.store(parents + column, node, is_new)
        tl.store(depths + column, own_depth + 1, is_new)
        for above in range(0, depth, LANES):
            level = above + lanes
            ancestor = tl.load(ancestors + node * depth + level, level < depth, other=0)
            ancestor = tl.where(level == own_depth, column, ancestor)
            tl.store(ancestors + column * depth + level, ancestor, is_new & (level < depth))
        if not MERGES:
            path_prob = tl.maximum(tl.load(path_probs + node) * accept_prob, _LEAST_PATH_PROB)
            tl.store(path_probs + column, path_prob, is_new)
    if MERGES:
        tl.debug_barrier()
        _multiply_paths(depths, ancestors, accept_probs, path_probs, first_column + most * children, depth)


@triton.jit
def count_along_rows(mask):
    return tl.sum(mask.to(tl.int32), 1, keep_dims=True)


@triton.jit
def _multiply_paths(depths, ancestors, accept_probs, path_probs, columns, depth):
    """The factors are taken from the root down, so that no rounding can make a child likelier than its parent."""
    for start in range(0, columns, _BLOCK):
        column = start + tl.arange(0, _BLOCK)
        own_depths = tl.load(depths + column, column < columns, other=0).to(tl.int32)
        product = tl.full((_BLOCK,), 1.0, tl.float32)
        for level in range(tl.max(own_depths)):
            ancestor = tl.load(ancestors + column * depth + level, level < own_depths, other=0)
            product *= tl.load(accept_probs + ancestor, level < own_depths, other=1.0)
        tl.store(path_probs + column, tl.maximum(product, _LEAST_PATH_PROB), own_depths > 0)
