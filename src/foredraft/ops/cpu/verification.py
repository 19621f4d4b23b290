"""`VerificationOps` in C++. After a pass has emptied the caches, each call of NumPy takes microseconds."""

import numpy as np

from foredraft.ops import _native
from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.cpu.trees import CpuTreeOps
from foredraft.ops.tree import Tree
from foredraft.ops.verification import Accepted, Review, Selection, VerificationOps


class CpuVerificationOps(VerificationOps):
    def __init__(self, xp: Arrays) -> None:
        super().__init__(xp)
        self._trees = CpuTreeOps(xp)

    def select(self, tree: Tree, last_tokens: Array, limits: Array, max_rows: int, total: int) -> Selection:
        ranking, sizes = self._trees.rank(tree, limits, max_rows), np.empty((len(limits), 2), np.int64)
        rows, depth = _native.share_rows(ranking, total, sizes), tree.ancestors.shape[2]
        selection = Selection(
            requests=np.empty(rows, np.int64),
            places=np.empty(rows, np.int64),
            real=np.empty(rows, np.bool_),
            tokens=np.empty(rows, np.int64),
            depths=np.empty(rows, np.int64),
            parents=np.empty(rows, np.int64),
            ancestors=np.empty((rows, depth), np.int64),
            path_tokens=np.empty((rows, depth), np.int64),
            sizes=sizes,
            most=min(ranking.columns.shape[1], 1 + total),
        )
        _native.list_rows(tree, ranking, last_tokens, selection)
        return selection

    def accept(self, selection: Selection, drawn: Array) -> Accepted:
        count, depth = len(selection.sizes), selection.ancestors.shape[1]
        if not depth:
            return super().accept(selection, drawn)
        accepted = Accepted(
            mask=np.empty(len(drawn), np.bool_),
            paths=np.empty((count, 1 + depth), np.int64),
            tokens=np.empty((count, 1 + depth), np.int64),
            counts=np.empty(count, np.int64),
        )
        _native.accept_rows(selection, drawn, accepted)
        return accepted

    def review(self, tree: Tree, tokens: Array) -> Review:
        count, columns, depth = tree.ancestors.shape
        judged, hits = np.zeros((count, columns), np.bool_), np.zeros((count, columns), np.bool_)
        chain_probs = np.zeros((count, depth), np.float32)
        review = Review(judged, hits, tree.depths, tree.path_probs, tree.rate_ids, tree.first_choices, chain_probs)
        _native.review_nodes(tree, tokens, review)
        return review
