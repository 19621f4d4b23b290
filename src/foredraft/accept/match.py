"""Accept a draft token if it is the token that the target draws. For any tree, the text is plain decoding's."""

from collections.abc import Callable, Iterator, Mapping, Sequence


def match(children: Sequence[Mapping[int, int]], draw: Callable[[int], int]) -> Iterator[tuple[int, int | None]]:
    """Walk down from node 0, yielding each accepted token with its node, and last the target's own with None.

    `children[node]` maps a token to a node, and `draw(node)` is the target's token after that node. A token is
    drawn only when the caller asks for it, so the draw can depend on what was committed before it.
    """
    node: int | None = 0
    while node is not None:
        token = draw(node)
        node = children[node].get(token)
        yield token, node
