"""The choices that make an engine one method rather than another."""

from contextlib import nullcontext
from dataclasses import dataclass, field

from foredraft.drafters.base import Drafter
from foredraft.drafters.particles import ParticleDrafter
from foredraft.engine.budget import Planner
from foredraft.engine.riding import ParallelDrafting
from foredraft.ops.protocol import ExecutionContext


@dataclass(frozen=True)
class Placement:
    """Where each model's passes run, and the planner that knows what they cost there."""

    planner: Planner = field(default_factory=Planner)
    target: ExecutionContext = nullcontext
    drafter: ExecutionContext = nullcontext


@dataclass(frozen=True, kw_only=True)
class Speculation:
    drafter: Drafter
    max_depth: int
    max_rows: int
    """Of one request's draft."""
    in_turn: Placement = field(default_factory=Placement)
    overlapped: Placement | None = None
    """For steps in which both models run at once, if there may be any."""
    always_overlap: bool = False
    """Otherwise batches overlap only while the planners expect that to be faster."""
    particles: ParticleDrafter | None = None
    """For requests under SMC-SD, if there is a small model to draft them."""
    riding: ParallelDrafting | None = None
    """For a drafter whose masks may ride in the target's pass."""
