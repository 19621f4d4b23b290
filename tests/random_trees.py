"""Grows random draft trees with some `TreeOps`, and checks every level against trees of plain Python objects."""

from dataclasses import dataclass, field

import numpy as np

from foredraft.ops.tree import FORCED, LEAST_PATH_PROB, Bounds, Candidates, Frontier, RateTable, Tree, room_for

EDGES = np.array([0.1, 0.25, 0.5], np.float32)
CLASSES, AGREEMENTS = 2, 3
# Few values make many ties, and the smallest takes a path below the least probability.
ACCEPT_PROBS = np.array([1, 1, 0.9, 0.5, 0.5, 0.3, 0.25, 1e-20, 0], np.float32)


@dataclass(eq=False)
class Node:
    column: int
    token: int
    parent: "Node | None"
    accept_prob: float = 1.0
    rate_id: int = -1
    first_choice: int = 0
    order: int = -1
    output: int = 0
    hint: int = -1
    agreement: int = 0
    children: dict = field(default_factory=dict)

    @property
    def path(self):
        return [*self.parent.path, self] if self.parent else []

    @property
    def path_prob(self):
        product = self.parent.path_prob * np.float32(self.accept_prob) if self.parent else 1
        return np.float32(max(product, LEAST_PATH_PROB))

    def add(self, token, column):
        return self.children.setdefault(token, Node(column, token, self))

    def nodes(self):
        return [self, *(node for child in self.children.values() for node in child.nodes())]

    def ranked(self):
        return sorted(self.nodes(), key=lambda node: (-node.path_prob, node.column))


def padded(values, length, fill):
    return values + [fill] * (length - len(values))


def as_arrays(roots, columns, depth):
    def fields(node):
        if not node:
            return -1, -1, 0, [0] * depth, 0, 1, -1, 0, -1, 0, -1, 0
        path, parent = [each.column for each in node.path], node.parent.column if node.parent else -1
        rating = node.path_prob, node.accept_prob, node.rate_id, node.first_choice
        progress = node.order, node.output, node.hint, node.agreement
        return node.token, parent, len(path), padded(path, depth, 0), *rating, *progress

    by_column = [{node.column: node for node in root.nodes()} for root in roots]
    cells = zip(*(fields(nodes.get(column)) for nodes in by_column for column in range(columns)), strict=True)
    arrays = map(np.array, cells, [np.float32 if name.endswith("probs") else np.int64 for name in Tree._fields])
    return Tree(*(array.reshape(len(roots), columns, *array.shape[1:]) for array in arrays))


def seeded_root(rng, nodes, depth, vocabulary):
    root = Node(0, int(rng.integers(vocabulary)), None, first_choice=1)
    known = [root]
    for _ in range(nodes):
        parent, token = known[-1 if rng.random() < 0.7 else rng.integers(len(known))], int(rng.integers(vocabulary))
        if len(parent.path) < depth and token not in parent.children:
            known.append(parent.add(token, len(known)))
            known[-1].accept_prob = rng.choice(ACCEPT_PROBS[: 3 if rng.random() < 0.8 else None])
    return root


def choose(root, request, bounds, width, covered, starts):
    def is_open(node):
        is_ready = (node.parent and node.parent.order >= 0) if starts is None else starts[request, node.column]
        is_covered = covered is None or covered[request, node.column]
        may_grow = node.order < 0 and len(node.path) < bounds.depths[request]
        return may_grow and is_covered and (is_ready or not bounds.needs_parents)

    expanded = sum(node.order >= 0 for node in root.nodes())
    chosen = list(filter(is_open, root.ranked()[: bounds.rows[request]]))
    chosen = chosen[: max(0, min(width, bounds.slots[request] - expanded))]
    for order, node in enumerate(chosen, expanded):
        node.order = order
    return chosen


def as_frontier(entries, depth, most):
    def fields(request, place, node, real):
        own = request, node.column, place, node.token, len(node.path), max(node.order, 0), (node.parent or node).output
        tokens, orders = [each.token for each in node.path], [max(each.order, 0) for each in node.path]
        return *own, padded(tokens, depth, -1), padded(orders, depth, 0), real

    return Frontier(*map(np.array, zip(*(fields(*entry) for entry in entries), strict=True)), most)


def give_children(node, tokens, probs, rates, kind, first_column, round_number, merges):
    hint = node.hint if merges else -1
    if merges and node.agreement == FORCED:
        return
    offers = [*zip(tokens, probs, strict=True), (-1 if hint in tokens else hint, 0)]
    for choice, (token, prob) in enumerate(offers):
        if token >= 0:
            child = node.add(int(token), first_column + choice)
            at = kind, node.agreement * (token == hint), sum(prob >= EDGES)
            child.accept_prob, child.rate_id = rates[at], np.ravel_multi_index(at, rates.shape)
            child.first_choice = child.first_choice if choice else round_number


def assert_same(xp, found, expected):
    for name, own, wanted in zip(expected._fields, found, expected, strict=True):
        np.testing.assert_array_equal(own if name == "most" else xp.read(own), wanted, name, strict=True)


def check_growth(xp, ops, seed, *, seeds=(0, 0, 6, 20), depths=(1, 3, 6), widths=(1, 2, 5), offers=(1, 3), levels=4):
    """Two rounds of levels, with sizes drawn from the given ones. Returns the final trees and their roots."""
    rng = np.random.default_rng(seed)
    count, (nodes, depth, offered) = rng.integers(1, 4), (int(rng.choice(each)) for each in (seeds, depths, offers))
    vocabulary, rates = offered + 2, rng.choice(ACCEPT_PROBS, (CLASSES, AGREEMENTS, len(EDGES) + 1))
    roots = [seeded_root(rng, nodes, depth, vocabulary) for _ in range(count)]
    filled = max(len(root.nodes()) for root in roots)

    def upload(nest):
        return nest._make(xp.upload(each) if isinstance(each, np.ndarray) else each for each in nest)

    for round_number in (1, 2):
        most_rows, merges, outputs = int(rng.integers(1, 20 + 2 * nodes)), bool(nodes) or round_number > 1, 0
        limits = (np.minimum(rng.integers(0, 4 * most + 1, count), most) for most in (depth, most_rows, 9 + nodes))
        bounds = Bounds(*limits, most_rows, needs_parents=bool(rng.integers(2)))
        for node in (node for root in roots for node in root.nodes()):
            node.order, node.hint = -1, int(rng.integers(-1, vocabulary))
            node.agreement = FORCED if rng.random() < 0.1 else int(rng.integers(1, AGREEMENTS)) * (node.hint >= 0)
        tree = upload(as_arrays(roots, filled, depth))
        for level in range(levels):
            columns, width = tree.tokens.shape[1], int(rng.choice(widths))
            covered = rng.random((count, columns)) < 0.8 if rng.random() < 0.3 else None
            starts = None if level else rng.random((count, columns)) < 0.8
            masks = {"covered": covered, "starts": starts}
            masks = {name: xp.upload(mask) for name, mask in masks.items() if mask is not None}
            frontier = ops.frontier(tree, upload(bounds), width=width, first_output=outputs, **masks)

            chosen = [choose(root, request, bounds, width, covered, starts) for request, root in enumerate(roots)]
            most, entries = max(map(len, chosen)) if xp.on_host else min(width, most_rows, columns), []
            for request, own in enumerate(chosen):
                for place, node in enumerate(own if xp.on_host else padded(own, most, None)):
                    entries.append((request, place, node or roots[request], node is not None))
                    if node:
                        node.output = outputs + len(entries) - 1
            assert len(frontier.nodes) == len(entries)
            if not entries:
                continue
            assert_same(xp, frontier, as_frontier(entries, depth, most))

            tokens = np.array([rng.permutation(vocabulary)[:offered] for _ in entries])
            tokens[np.arange(offered) >= rng.integers(0, 3 * offered + 1, (len(entries), 1))] = -1
            probs = rng.choice(np.array([0, 0.05, 0.25, 0.3, 0.5, 1], np.float32), tokens.shape)
            classes = rng.integers(CLASSES, size=(len(entries), 1)) if rng.integers(2) else int(rng.integers(CLASSES))
            first, filled, outputs = filled, filled + most * (offered + merges), outputs + len(entries)
            tree = tree.with_columns(xp, room_for(filled))
            settings = {"first_column": first, "round_number": round_number, "merges": merges}
            candidates, table = Candidates(tokens, probs, classes), RateTable(EDGES, rates)
            ops.expand(tree, frontier, upload(candidates), upload(table), **settings)

            kinds = np.broadcast_to(classes, (len(entries), 1))[:, 0]
            for (_, place, node, real), *offer, kind in zip(entries, tokens, probs, kinds, strict=True):
                if real:
                    give_children(node, *offer, rates, kind, first + place * (offered + merges), round_number, merges)
            assert_same(xp, tree, as_arrays(roots, room_for(filled), depth))
    return tree, roots


def random_trees(rng, count, nodes, depth, vocabulary):
    roots = [seeded_root(rng, rng.integers(nodes // 2, nodes + 1), depth, vocabulary) for _ in range(count)]
    for node in (node for root in roots for node in root.nodes()):
        for choice, child in enumerate(node.children.values()):
            child.first_choice = rng.choice([0, 2] if choice else [1, 1, 1, 2])
    return as_arrays(roots, nodes + 3, depth)


def check_verification(xp, found, expected, rng, tree, max_rows, total, vocabulary, accuracy=0.9):
    """Compare two forms of `VerificationOps`. The first works on the arrays of `xp`, and the second on NumPy's."""
    count, own_tree = len(tree.tokens), tree._make(map(xp.upload, tree))
    inputs = rng.integers(100, size=count), np.minimum(rng.integers(0, 3 * max_rows + 1, count), max_rows)
    selection = expected.select(tree, *inputs, max_rows, total)
    own_selection = found.select(own_tree, *map(xp.upload, inputs), max_rows, total)
    assert_same(xp, own_selection, selection)

    drawn = rng.integers(-1, vocabulary, len(selection.tokens))
    for row in np.nonzero((selection.parents >= 0) & (rng.random(len(drawn)) < accuracy))[0]:
        drawn[selection.parents[row]] = selection.tokens[row]
    accepted = expected.accept(selection, drawn)
    own_accepted = found.accept(own_selection, xp.upload(drawn))
    assert_same(xp, own_accepted, accepted)
    assert_same(xp, found.review(own_tree, own_accepted.tokens), expected.review(tree, accepted.tokens))
    return accepted
