"""The choices of a method that a kind of draft model reads when it builds its drafter."""

import os
from dataclasses import dataclass
from typing import Literal

FlexMode = Literal["auto", "parallel", "sequential"]


@dataclass(frozen=True, kw_only=True)
class DraftSettings:
    name: str
    """The method's name."""
    lookup: bool = False
    """Whether prompt lookup's draft tokens are merged with the model's. Such a method also runs without a model."""
    width: int = 1
    """How many alternative tokens the draft model offers at each position."""
    max_depth: int = 16
    """The most draft tokens on one path of a draft."""
    adaptive: bool = True
    """Whether measured costs decide how much is drafted. Otherwise every draft grows to its limits."""
    rejection: bool = False
    """Whether draft tokens are accepted by rejection sampling, and not by matching the target's own draw."""
    branches: int = 0
    """D²SD: the most positions from which a second drafter drafts the block again."""
    always_branch: bool = False
    """D²SD: whether every block gets that many branches, whatever they cost."""
    second: str | os.PathLike[str] | None = None
    """D²SD: the second drafter, if it is not the one stored beside the first."""
    mode: FlexMode = "auto"
    """FlexDraft: whether mask tokens run inside the target's pass, or in a pass of their own."""
    threshold: float = 0.0
    """FlexDraft: the lowest `path_prob` of a draft token that may be verified."""
