"""Puts a method's choices together: its drafter, its row budget, and each model's share of the hardware."""

from collections.abc import Sequence
from contextlib import nullcontext

from foredraft.drafters.base import Drafter
from foredraft.drafters.custom import build_drafter
from foredraft.drafters.dflash.d2sd import D2SDDrafter
from foredraft.drafters.dflash.drafter import DFlashDrafter, DFlashProposer
from foredraft.drafters.dflash.model import BlockModel
from foredraft.drafters.flexdraft.drafter import FlexDrafter, FlexProposer
from foredraft.drafters.flexdraft.model import FlexModel
from foredraft.drafters.lookup import LookupDrafter
from foredraft.drafters.particles import ParticleDrafter
from foredraft.drafters.small_model import DraftModelRunner
from foredraft.drafters.tree import SampledChainDrafter, TreeDrafter
from foredraft.engine.budget import MeasuredPlanner, Planner
from foredraft.engine.costs import CostCurve, measure, measure_masks
from foredraft.engine.riding import MaskCost, ParallelDrafting
from foredraft.engine.speculation import Placement, Speculation
from foredraft.methods import Method
from foredraft.models.decoder import Decoder
from foredraft.ops.protocol import ExecutionContext
from foredraft.runtime.devices import Hardware

DraftModel = Decoder | BlockModel | FlexModel

_DRAFTERS_SHARE = 0.25  # of the threads, while both models run
_ACCELERATED_ROWS = 64  # in a draft. More would cost the GPU little, but Python much.


def assemble(method: Method, hardware: Hardware, target: Decoder, models: Sequence[DraftModel]) -> Speculation:
    """`models` are the drafter's: none, a small model, one or two block drafters, or FlexDraft's."""
    small = models[0] if models else None
    threads = hardware.target.threads
    draft_threads = hardware.draft_threads or max(1, int(threads * _DRAFTERS_SHARE))
    target_threads = max(1, threads - draft_threads) if small else threads
    if not (hardware.shares_cores or hardware.draft_threads):
        target_threads = draft_threads = threads
    always_split = small is not None and hardware.draft_threads is not None
    runs_apart = small is not None and not isinstance(small, FlexModel)
    has_room = threads > 1 or not hardware.shares_cores
    may_overlap = method.overlap == "always" or (method.overlap == "if faster" and runs_apart and has_room)

    whole: tuple[ExecutionContext, ExecutionContext] = (nullcontext, nullcontext)
    split = whole
    if small and (always_split or may_overlap):
        split = hardware.target.execution_context(target_threads), hardware.drafter.execution_context(draft_threads)
    in_turn = split if always_split else whole

    planners, drafting = (Planner(), Planner()), None
    if method.adaptive:
        verifying, drafting = _measure(target, in_turn[0]), _measure(small, in_turn[1]) if small else None
        shares = (1.0, 1.0) if always_split else (target_threads / threads, draft_threads / threads)
        planners = (
            MeasuredPlanner(verifying, drafting),
            MeasuredPlanner(verifying.on_share(shares[0]), drafting.on_share(shares[1]) if drafting else None),
        )
    drafter = make_drafter(method, target.config.vocab_size, models)
    return Speculation(
        drafter=drafter,
        max_depth=method.max_depth,
        max_rows=_ACCELERATED_ROWS if hardware.target.accelerated and method.open_rows else method.max_rows,
        in_turn=Placement(planners[0], *in_turn),
        overlapped=Placement(planners[1], *split) if may_overlap else None,
        always_overlap=method.overlap == "always",
        particles=ParticleDrafter(DraftModelRunner(small, target.config.vocab_size))
        if isinstance(small, Decoder)
        else None,
        riding=_riding(method, small, drafter, drafting) if isinstance(small, FlexModel) else None,
    )


def _riding(method: Method, model: FlexModel, drafter: Drafter, drafting: CostCurve | None) -> ParallelDrafting | None:
    if method.mode == "sequential":
        return None
    fares = MaskCost(measure_masks(model, drafting), model.weights.shared_part)
    assert isinstance(drafter, FlexDrafter)
    return ParallelDrafting(
        drafter=drafter,
        run=model.run_with_target,
        fares=fares,
        max_depth=method.max_depth,
        always=method.mode == "parallel",
    )


def _measure(model: DraftModel, lane: ExecutionContext) -> CostCurve:
    with lane():
        return measure(model)


def make_drafter(method: Method, vocabulary: int, models: Sequence[DraftModel]) -> Drafter:
    """The class that the method names, or else the one that suits its models."""
    lookup = LookupDrafter() if method.lookup else None

    def at_work(model: DraftModel) -> DraftModelRunner | DFlashProposer | FlexProposer:
        if isinstance(model, Decoder):
            return DraftModelRunner(model, vocabulary)
        if isinstance(model, BlockModel):
            return DFlashProposer(model, vocabulary, width=method.width, lookup=lookup)
        return FlexProposer(model, vocabulary, width=method.width, lookup=lookup)

    guessers = list(map(at_work, models))
    if method.drafter:
        return build_drafter(method.drafter, guessers)
    match guessers:
        case [DraftModelRunner() as small] if method.rejection:
            return SampledChainDrafter(small)
        case [DraftModelRunner() as small]:
            return TreeDrafter(small, width=method.width, lookup=lookup)
        case [DFlashProposer() as first]:
            return DFlashDrafter(first, lookup)
        case [DFlashProposer() as first, DFlashProposer() as second]:
            return D2SDDrafter(first, second, branches=method.branches, fixed=method.always_branch)
        case [FlexProposer() as tuned]:
            return FlexDrafter(tuned, lookup, threshold=method.threshold)
    return lookup or Drafter()
