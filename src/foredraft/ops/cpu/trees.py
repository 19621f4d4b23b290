"""`TreeOps` in C++. A level of the array form is some 90 calls of NumPy, which outlast a small draft model's pass."""

import numpy as np

from foredraft.ops import _native
from foredraft.ops.arrays import Array
from foredraft.ops.tree import Bounds, Candidates, Frontier, RankedNodes, RateTable, Tree, TreeOps


class CpuTreeOps(TreeOps):
    def rank(self, tree: Tree, limits: Array, most: int) -> RankedNodes:
        shape = len(limits), min(1 + most, tree.tokens.shape[1])
        ranking = RankedNodes(np.empty(shape, np.int64), np.empty(shape, np.float32))
        _native.rank_nodes(tree, limits, ranking)
        return ranking

    def expandable(
        self, tree: Tree, ranking: RankedNodes, bounds: Bounds, width: int, covered: Array | None, starts: Array | None
    ) -> Array:
        chosen = np.zeros(ranking.columns.shape, np.bool_)
        _native.mark_expandable(tree, ranking, bounds, width, covered, starts, chosen)
        return chosen

    def take(self, tree: Tree, ranking: RankedNodes, chosen: Array, width: int, first_output: int) -> Frontier:
        count = np.count_nonzero(chosen)
        fields, paths = np.empty((7, count), np.int64), np.empty((2, count, tree.ancestors.shape[2]), np.int64)
        most = _native.take_nodes(tree, ranking, chosen, first_output, fields, paths)
        return Frontier._make((*map(fields.__getitem__, range(7)), paths[0], paths[1], chosen[chosen], most))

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
        tokens = np.asarray(candidates.tokens, np.int64)
        probs = np.asarray(candidates.probs, np.float32)
        classes = np.empty((len(frontier.nodes), 1), np.int64)
        classes[:] = candidates.classes
        _native.expand_nodes(tree, frontier, tokens, probs, classes, rates, first_column, round_number, merges)
