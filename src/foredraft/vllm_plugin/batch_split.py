"""MineDraft's two batches (arXiv 2603.18016): the target verifies one while the drafter drafts for the other."""

from collections.abc import Container, Sequence
from typing import TypeVar

Request = TypeVar("Request")


def split(decoding: Sequence[Request], rested: Container[Request]) -> tuple[list[Request], list[Request]]:
    """Returns the requests to verify in this step, and those to draft for meanwhile.

    The `rested` requests sat out the last step and are verified now, so none waits twice. The others hold no drafts and
    can change batches freely. If they outnumber the rested by two or more, the newest of them run again at once,
    without drafts.
    """
    due = [request for request in decoding if request in rested]
    others = [request for request in decoding if request not in rested]
    resting = len(others) - max(0, len(others) - len(due)) // 2
    return due + others[resting:], others[:resting]
