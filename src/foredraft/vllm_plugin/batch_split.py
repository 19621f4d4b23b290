"""MineDraft's two batches (arXiv 2603.18016): one is verified while the other is drafted."""

from collections.abc import Container, Sequence
from typing import TypeVar

Request = TypeVar("Request")


def split(decoding: Sequence[Request], rested: Container[Request]) -> tuple[list[Request], list[Request]]:
    """The requests to verify in this step, and those to draft meanwhile.

    Whoever sat out the last step goes now, so nobody waits twice. The others hold no drafts and can change sides
    freely: when they are the larger half by two or more, the newest go again at once, without drafts.
    """
    due = [request for request in decoding if request in rested]
    others = [request for request in decoding if request not in rested]
    resting = len(others) - max(0, len(others) - len(due)) // 2
    return due + others[resting:], others[:resting]
