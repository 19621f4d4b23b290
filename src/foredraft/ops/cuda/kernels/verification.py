"""`ops.verification.VerificationOps` in five launches, where the array form takes a hundred. See also `trees`."""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels.trees import LANES, ROWS, count_along_rows, rank_keys
from foredraft.ops.tree import Tree
from foredraft.ops.verification import Accepted, Review, Selection, VerificationOps

_BLOCK = tl.constexpr(1024)


class CudaVerificationOps(VerificationOps):
    def select(
        self, tree: Tree, last_tokens: torch.Tensor, limits: torch.Tensor, max_rows: int, total: int
    ) -> Selection:
        (count, columns, depth), empty = tree.ancestors.shape, tree.tokens.new_empty
        ranks, rows = min(columns, 1 + max_rows), count + total
        ranked, probs, rank_of = empty((count, ranks)), tree.path_probs.new_empty(count, ranks), empty(count, columns)
        selection = Selection(
            requests=empty(rows),
            places=empty(rows),
            real=empty(rows, dtype=torch.bool),
            tokens=empty(rows),
            depths=empty(rows),
            parents=empty(rows),
            ancestors=empty((rows, depth)),
            path_tokens=empty((rows, depth)),
            sizes=empty((count, 2)),
            most=min(ranks, 1 + total),
        )
        _rank_nodes[count, triton.cdiv(columns, ROWS.value)](
            tree.path_probs, limits.contiguous(), ranked, probs, rank_of, columns, ranks
        )
        _share_rows[count,](tree.depths, ranked, probs, selection.sizes, columns, ranks, total)
        _list_rows[count,](
            tree.tokens, tree.parents, tree.depths, tree.ancestors, last_tokens.contiguous(), ranked, rank_of,
            *selection[:-1], columns, depth, ranks, rows,
        )  # fmt: skip
        return selection

    def accept(self, selection: Selection, drawn: torch.Tensor) -> Accepted:
        (rows, depth), count, empty = selection.ancestors.shape, len(selection.sizes), drawn.new_empty
        if not depth:
            return super().accept(selection, drawn)
        accepted = Accepted(
            empty(rows, dtype=torch.bool), empty(count, 1 + depth), empty(count, 1 + depth), empty(count)
        )
        _accept[count,](
            selection.depths, selection.ancestors, selection.path_tokens, selection.parents, selection.sizes,
            drawn.contiguous(), *accepted, depth, rows,
        )  # fmt: skip
        return accepted

    def review(self, tree: Tree, tokens: torch.Tensor) -> Review:
        count, columns, depth = tree.ancestors.shape
        judged, hits = (tokens.new_empty((count, columns), dtype=torch.bool) for _ in range(2))
        chain_probs = tree.path_probs.new_zeros((count, depth))
        _review[count, triton.cdiv(columns, ROWS.value)](
            tree.tokens, tree.depths, tree.ancestors, tree.path_probs, tree.first_choices, tokens.contiguous(),
            judged, hits, chain_probs, columns, depth,
        )  # fmt: skip
        return Review(judged, hits, tree.depths, tree.path_probs, tree.rate_ids, tree.first_choices, chain_probs)


@triton.jit(do_not_specialize=["columns", "ranks"])
def _rank_nodes(path_probs, limits, ranked, ranked_probs, rank_of, columns, ranks):
    """`Tree.ranked`, and its inverse. A node's rank is the number of those that come before it."""
    request, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    path_probs, inside = path_probs + request * columns, column < columns
    probs, rank = tl.load(path_probs + column, inside, other=0.0), tl.zeros_like(column)
    for start in range(0, columns, 4 * LANES):
        others = start + tl.arange(0, 4 * LANES)[None, :]
        keys = rank_keys(tl.load(path_probs + others, others < columns, other=0.0), others)
        rank += count_along_rows(keys > rank_keys(probs, column))
    at, is_ranked = request * ranks + rank, inside & (rank < ranks)
    tl.store(rank_of + request * columns + column, rank, inside)
    tl.store(ranked + at, column, is_ranked)
    tl.store(ranked_probs + at, tl.where(rank <= tl.load(limits + request), probs, 0.0), is_ranked)


@triton.jit(do_not_specialize=["columns", "ranks", "total"])
def _share_rows(depths, ranked, ranked_probs, sizes, columns, ranks, total):
    """Each request bisects its ranking for the last node that is among the batch's `total` likeliest."""
    request, entries, lanes = tl.program_id(0), tl.num_programs(0) * ranks, tl.arange(0, _BLOCK)
    size, beyond = 0 * ranks, ranks
    while size + 1 < beyond:
        middle = (size + beyond) // 2
        prob, before = tl.load(ranked_probs + request * ranks + middle), tl.zeros_like(lanes)
        for start in range(0, entries, _BLOCK):
            entry = start + lanes
            probs = tl.load(ranked_probs + entry, (entry < entries) & (entry % ranks > 0), other=0.0)
            before += (rank_keys(probs, entry) > rank_keys(prob, request * ranks + middle)).to(tl.int32)
        is_chosen = (prob > 0) & (tl.sum(before) < total)
        size, beyond = tl.where(is_chosen, middle, size), tl.where(is_chosen, beyond, middle)
    deepest = tl.zeros((_BLOCK,), tl.int64)
    for start in range(0, size + 1, _BLOCK):
        node = tl.load(ranked + request * ranks + start + lanes, start + lanes <= size, other=0)
        deepest = tl.maximum(deepest, tl.load(depths + request * columns + node, node > 0, other=0))
    tl.store(sizes + 2 * request, size)
    tl.store(sizes + 2 * request + 1, tl.max(deepest))


@triton.jit
def _own_rows(sizes, rows):
    """This program's first row, how many real ones it has, and how many in all. The last program takes the padding."""
    request, before = tl.program_id(0), tl.zeros((_BLOCK // 4,), tl.int64)
    for start in range(0, request, _BLOCK // 4):
        others = start + tl.arange(0, _BLOCK // 4)
        before += tl.load(sizes + 2 * others, others < request, other=0)
    first, size = (request + tl.sum(before)).to(tl.int32), 1 + tl.load(sizes + 2 * request).to(tl.int32)
    return first, size, tl.where(request == tl.num_programs(0) - 1, rows - first, size)


@triton.jit(do_not_specialize=["columns", "depth", "ranks", "rows"])
def _list_rows(
    tokens, parents, depths, ancestors, last_tokens, ranked, rank_of, out_requests, out_places, out_real, out_tokens,
    out_depths, out_parents, out_ancestors, out_path_tokens, sizes, columns, depth, ranks, rows,
):  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    top, last_token = request * columns, tl.load(last_tokens + request)
    first, size, written = _own_rows(sizes, rows)
    for start in range(0, written, ROWS):
        place = start + tl.arange(0, ROWS)[:, None]
        row, listed, is_draft = first + place, place < written, (place > 0) & (place < size)
        node = top + tl.load(ranked + request * ranks + place, is_draft, other=0)
        parent_place = tl.load(rank_of + top + tl.load(parents + node), is_draft, other=0)
        tl.store(out_requests + row, request, listed)
        tl.store(out_places + row, tl.where(is_draft, place, 0), listed)
        tl.store(out_real + row, place < size, listed)
        tl.store(out_tokens + row, tl.where(is_draft, tl.load(tokens + node), last_token), listed)
        tl.store(out_depths + row, tl.load(depths + node), listed)
        tl.store(out_parents + row, tl.where(is_draft, first + parent_place, -1), listed)
        for above in range(0, depth, LANES):
            level = above + tl.arange(0, LANES)[None, :]
            at, mask = row * depth + level, listed & (level < depth)
            ancestor = tl.load(ancestors + node * depth + level, mask, other=0)
            tl.store(out_ancestors + at, tl.load(rank_of + top + ancestor, ancestor > 0, other=0), mask)
            tl.store(out_path_tokens + at, tl.load(tokens + top + ancestor, ancestor > 0, other=-1), mask)


@triton.jit(do_not_specialize=["drawn", "depth", "rows"])
def _accept(depths, ancestors, path_tokens, parents, sizes, drawn, out_mask, paths, tokens, counts, depth, rows):
    request, lanes = tl.program_id(0), tl.arange(0, LANES)[None, :]
    paths, tokens = paths + request * (1 + depth), tokens + request * (1 + depth)
    for above in range(0, 1 + depth, LANES):
        tl.store(paths + above + lanes, -1, above + lanes <= depth)
        tl.store(tokens + above + lanes, -1, above + lanes <= depth)
    tl.debug_barrier()

    first, size, written = _own_rows(sizes, rows)
    count = tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, written, ROWS):
        place = start + tl.arange(0, ROWS)[:, None]
        row, is_real, misses = first + place, place < size, tl.zeros_like(place)
        for above in range(0, depth, LANES):
            at = row * depth + above + lanes
            ancestor = tl.load(ancestors + at, is_real & (above + lanes < depth), other=0)
            wanted = tl.load(drawn + tl.load(parents + first + ancestor), ancestor > 0, other=0)
            misses += count_along_rows(wanted != tl.load(path_tokens + at, ancestor > 0, other=0))
        is_accepted, own_depth = is_real & (misses == 0), tl.load(depths + row, is_real, other=0)
        tl.store(out_mask + row, is_accepted, place < written)
        tl.store(paths + own_depth, row, is_accepted)
        tl.store(tokens + own_depth, tl.load(drawn + row, is_accepted, other=0), is_accepted)
        count += is_accepted.to(tl.int32)
    tl.store(counts + request, tl.sum(count) - 1)


@triton.jit(do_not_specialize=["columns", "depth"])
def _review(tokens, depths, ancestors, path_probs, first_choices, drawn, judged, hits, chain_probs, columns, depth):
    request, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    top, drawn, inside = request * columns, drawn + request * (1 + depth), column < columns
    own_depth = tl.load(depths + top + column, inside, other=0)
    is_draft, misses, others = own_depth > 0, tl.zeros_like(column), tl.zeros_like(column)
    for above in range(0, depth, LANES):
        level = above + tl.arange(0, LANES)[None, :]
        ancestor = top + tl.load(ancestors + (top + column) * depth + level, level < own_depth, other=0)
        is_wrong = tl.load(tokens + ancestor) != tl.load(drawn + level, level < depth, other=0)
        misses += count_along_rows(is_wrong & (level < own_depth - 1))
        others += count_along_rows(tl.load(first_choices + ancestor) != 1)
    wanted = tl.load(drawn + own_depth - 1, is_draft, other=-1)
    tl.store(judged + top + column, (misses == 0) & (wanted >= 0), inside)
    tl.store(hits + top + column, tl.load(tokens + top + column, is_draft, other=-1) == wanted, inside)
    on_chain = is_draft & (others == 0)
    tl.store(chain_probs + request * depth + own_depth - 1, tl.load(path_probs + top + column, on_chain), on_chain)
