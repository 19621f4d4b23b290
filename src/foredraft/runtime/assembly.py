"""Puts a method's choices together: its drafter, its planners, and each model's share of the hardware."""

from contextlib import nullcontext
from typing import NamedTuple

from foredraft.drafters.base import Drafter
from foredraft.drafters.loading.custom import build_drafter
from foredraft.drafters.loading.protocol import LoadedDrafter
from foredraft.drafters.loading.timing import TimedPass, decoder_pass
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.engine.budget import Planner
from foredraft.engine.costs import CostCurve
from foredraft.engine.planner import MeasuredPlanner
from foredraft.engine.speculation import Placement, Speculation
from foredraft.methods import Method
from foredraft.models.decoder import Decoder
from foredraft.ops.protocol import Backend, ExecutionContext
from foredraft.runtime.cost_cache import CostCache
from foredraft.runtime.devices import Hardware

# The drafter gets this fraction of the threads while both models run. Pinning the threads gained nothing.
_DRAFTERS_SHARE = 0.25
_CONTENTION = 1.3  # On one GPU, each is expected to take this many times as long beside the other.
_ACCELERATED_ROWS = 64  # The most draft tokens for a request on a GPU. More would cost it little, but Python much.


class _Share(NamedTuple):
    """The threads on which one model runs, and the context that moves its passes onto them."""

    threads: int
    context: ExecutionContext = nullcontext


def assemble(
    method: Method, hardware: Hardware, target: Decoder, draft: LoadedDrafter | None, *, runs_apart: bool
) -> Speculation:
    """`runs_apart` says whether the draft model can run at the same time as the target."""
    drafter, threads = _drafter(method, draft), hardware.target.threads
    can_overlap = runs_apart and (threads > 1 or not hardware.shares_cores)
    may_overlap = method.overlap == "always" or (method.overlap == "if faster" and can_overlap)

    # Each pair is the target's share and then the drafter's.
    whole = _Share(threads), _Share(threads)
    split = _split(hardware) if draft and (may_overlap or hardware.draft_threads) else whole
    in_turn = split if hardware.draft_threads and not _shares_gpu(hardware) else whole

    costs = CostCache()

    def measure(timed: TimedPass, share: _Share, parent: CostCurve | None = None) -> CostCurve:
        with share.context():
            return costs.curve(timed, share.threads, parent)

    def beside(curve: CostCurve, model: int) -> CostCurve:
        share = split[model].threads / in_turn[model].threads
        return curve.slowed(_CONTENTION) if _shares_gpu(hardware) else curve.on_share(share)

    planner, overlap_planner, drafting = Planner(), Planner(), None
    if method.adaptive:
        verifying = measure(decoder_pass(target), in_turn[0])
        drafting = measure(draft.timed_pass, in_turn[1]) if draft else None
        padded = None if target.backend.arrays.on_host else target.backend.padded
        planner = MeasuredPlanner(verifying, drafting, padded)
        overlap_planner = MeasuredPlanner(beside(verifying, 0), beside(drafting, 1) if drafting else None, padded)
    drafter.time_passes(lambda timed: measure(timed, in_turn[1], drafting))
    return Speculation(
        drafter=drafter,
        max_depth=method.max_depth,
        max_rows=_ACCELERATED_ROWS if hardware.target.accelerated and method.open_rows else method.max_rows,
        remembers=method.lookup_memory,
        in_turn=Placement(planner, in_turn[0].context, in_turn[1].context),
        overlapped=Placement(overlap_planner, split[0].context, split[1].context) if may_overlap else None,
        always_overlap=method.overlap == "always",
    )


def _drafter(method: Method, draft: LoadedDrafter | None) -> Drafter:
    """The drafter that the method names, or else the draft model's own, or else one that needs no model."""
    if method.drafter is not None:
        return build_drafter(method.drafter, draft.runners if draft else ())
    if draft:
        return draft.drafter
    return LookupDrafter() if method.lookup else Drafter()


def _shares_gpu(hardware: Hardware) -> bool:
    return hardware.target.accelerated and hardware.drafter is hardware.target


def _split(hardware: Hardware) -> tuple[_Share, _Share]:
    """The shares of the target and the drafter when both run at once. Beside a GPU, a model keeps every thread.

    A model on a GPU stays on its main stream, except for a drafter that shares the target's.
    """
    target = drafter = threads = hardware.target.threads
    if _shares_gpu(hardware):
        return _Share(threads), _Share(threads, hardware.drafter.execution_context(threads))
    if hardware.shares_cores or hardware.draft_threads:
        drafter = hardware.draft_threads or max(1, int(threads * _DRAFTERS_SHARE))
        target = max(1, threads - drafter)

    def share(backend: Backend, threads: int) -> _Share:
        return _Share(threads) if backend.accelerated else _Share(threads, backend.execution_context(threads))

    return share(hardware.target, target), share(hardware.drafter, drafter)
