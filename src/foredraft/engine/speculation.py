"""The choices that make an engine run one method and not another."""

from contextlib import nullcontext
from dataclasses import dataclass, field

from foredraft.drafters.base import Drafter
from foredraft.drafters.grow.drafter import ModelDrafter
from foredraft.drafters.grow.watch import AcceptanceWatch
from foredraft.engine.budget import Mode, Planner
from foredraft.engine.modes import MeasuredModes, Modes
from foredraft.engine.planner import MeasuredPlanner
from foredraft.models.decoder import Decoder
from foredraft.ops.protocol import ExecutionContext


@dataclass(frozen=True)
class Placement:
    """The threads or streams on which each model runs, and the planner that knows what passes cost there."""

    planner: Planner = field(default_factory=Planner)
    target: ExecutionContext = nullcontext
    drafter: ExecutionContext = nullcontext


@dataclass(frozen=True, kw_only=True)
class Speculation:
    drafter: Drafter
    max_depth: int
    """The most draft tokens on one path of a draft. With 0, the drafter is never asked for drafts."""
    max_rows: int
    """The most draft tokens that are verified for one request in a step."""
    remembers: bool = False
    """Whether the drafter is given the text of each request that finishes."""
    in_turn: Placement = field(default_factory=Placement)
    """The placement for steps in which the drafter and the target run one after the other."""
    overlapped: Placement | None = None
    """The placement for steps in which both models run at once, or None if they never do."""
    always_overlap: bool = False
    """If False, batches overlap only while the planners expect that to be faster."""
    watch: AcceptanceWatch | None = None

    def can_run_ahead(self, target: Decoder) -> bool:
        """Whether any step can be drafted and verified before the host has the tokens of the one before."""
        if self._fullest_mode is Mode.LOOKUP and not self._chooser:
            return False
        drafter = self.drafter
        return drafter.backend is target.backend if isinstance(drafter, ModelDrafter) else not target.gives_states

    def modes(self, *, runs_ahead: bool) -> Modes:
        if not (planner := self._chooser):
            return Modes(self._fullest_mode)
        ahead = Mode.MODEL if isinstance(self.drafter, ModelDrafter) else Mode.PLAIN
        return MeasuredModes(self._fullest_mode, planner, ahead=ahead if runs_ahead else None)

    @property
    def _fullest_mode(self) -> Mode:
        is_model_alone = isinstance(self.drafter, ModelDrafter) and not self.drafter.reads_tokens
        return Mode.PLAIN if not self.max_depth else Mode.MODEL if is_model_alone else Mode.LOOKUP

    @property
    def _chooser(self) -> MeasuredPlanner | None:
        """The planner by which steps choose their mode. They do not under a fixed depth or a fixed overlap."""
        planner = self.in_turn.planner
        return planner if isinstance(planner, MeasuredPlanner) and not self.always_overlap else None
