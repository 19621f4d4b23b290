"""Puts a method's choices together: its drafter, its row budget, and the hardware that each model runs on."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from foredraft.drafters.base import Drafter
from foredraft.drafters.blocks import BlockFiller
from foredraft.drafters.d2sd import D2SDDrafter
from foredraft.drafters.dflash import DFlashDrafter
from foredraft.drafters.flexdraft import FlexDrafter, FlexFiller
from foredraft.drafters.lookup import LookupDrafter
from foredraft.drafters.particles import ParticleDrafter
from foredraft.drafters.small_model import SmallModel
from foredraft.drafters.tree import SampledChainDrafter, TreeDrafter
from foredraft.engine.budget import MeasuredPlanner, Planner
from foredraft.engine.costs import CostCurve, measure, measure_masks
from foredraft.engine.riding import Fares, Riding
from foredraft.engine.speculation import Placement, Speculation
from foredraft.errors import ForedraftError
from foredraft.methods import Method
from foredraft.model.block import BlockModel
from foredraft.model.decoder import Decoder
from foredraft.model.flex import FlexModel
from foredraft.ops.backend import Backend, Lane
from foredraft.ops.cores import usable_cores
from foredraft.ops.cpu import CpuBackend
from foredraft.ops.reference import ReferenceBackend
from foredraft.params import check_int

DraftModel = Decoder | BlockModel | FlexModel

_DRAFTERS_SHARE = 0.25  # of the threads, while both models run


@dataclass(frozen=True)
class Hardware:
    target: Backend
    drafter: Backend
    draft_threads: int | None
    """The threads that are the drafter's alone. None lets each model have them all while the other rests."""


def choose_hardware(device: object, threads: int | None, draft_device: object, draft_threads: int | None) -> Hardware:
    threads = usable_cores() if threads is None else check_int("threads", threads, 1, 1024)
    if draft_threads is not None and check_int("draft_threads", draft_threads, 1) >= threads:
        raise ForedraftError(
            f"draft_threads leaves the target none of the {threads} threads; lower it or raise threads."
        )
    kinds = [_kind("device", device), _kind("draft_device", device if draft_device is None else draft_device)]
    backends: dict[str, Backend] = {
        kind: CpuBackend(threads) if kind == "cpu" else ReferenceBackend() for kind in set(kinds)
    }
    return Hardware(backends[kinds[0]], backends[kinds[1]], draft_threads)


def assemble(method: Method, hardware: Hardware, target: Decoder, models: Sequence[DraftModel]) -> Speculation:
    """`models` are the drafter's: none, a small model, one or two block drafters, or FlexDraft's."""
    small = models[0] if models else None
    threads = hardware.target.threads
    draft_threads = hardware.draft_threads or max(1, int(threads * _DRAFTERS_SHARE))
    target_threads = max(1, threads - draft_threads) if small else threads
    always_split = small is not None and hardware.draft_threads is not None
    runs_apart = small is not None and not isinstance(small, FlexModel)
    may_overlap = method.overlap == "always" or (method.overlap == "if faster" and runs_apart and threads > 1)

    whole: tuple[Lane, Lane] = (nullcontext, nullcontext)
    split = whole
    if small and (always_split or may_overlap):
        split = hardware.target.lane(target_threads), hardware.drafter.lane(draft_threads)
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
        max_rows=method.max_rows,
        in_turn=Placement(planners[0], *in_turn),
        overlapped=Placement(planners[1], *split) if may_overlap else None,
        always_overlap=method.overlap == "always",
        particles=ParticleDrafter(SmallModel(small, target.config.vocab_size)) if isinstance(small, Decoder) else None,
        riding=_riding(method, small, drafter, drafting) if isinstance(small, FlexModel) else None,
    )


def _riding(method: Method, model: FlexModel, drafter: Drafter, drafting: CostCurve | None) -> Riding | None:
    if method.mode == "sequential":
        return None
    fares = Fares(measure_masks(model, drafting), model.weights.shared_part)
    assert isinstance(drafter, FlexDrafter)
    return Riding(
        drafter=drafter,
        run=model.run_with_target,
        fares=fares,
        max_depth=method.max_depth,
        always=method.mode == "parallel",
    )


def _kind(argument: str, device: object) -> str:
    if device not in ("auto", "cpu", "reference"):
        raise ForedraftError(f"There is no {argument} {device!r}; use auto, cpu or reference.")
    return "reference" if device == "reference" else "cpu"


def _measure(model: DraftModel, lane: Lane) -> CostCurve:
    with lane():
        return measure(model)


def make_drafter(method: Method, vocabulary: int, models: Sequence[DraftModel]) -> Drafter:
    lookup = LookupDrafter() if method.lookup else None

    def filler(model: BlockModel) -> BlockFiller:
        return BlockFiller(model, vocabulary, width=method.width, lookup=lookup)

    match models:
        case [Decoder() as small] if method.rejection:
            return SampledChainDrafter(SmallModel(small, vocabulary))
        case [Decoder() as small]:
            return TreeDrafter(SmallModel(small, vocabulary), width=method.width, lookup=lookup)
        case [BlockModel() as first]:
            return DFlashDrafter(filler(first), lookup)
        case [BlockModel() as first, BlockModel() as second]:
            return D2SDDrafter(filler(first), filler(second), branches=method.branches, fixed=method.always_branch)
        case [FlexModel() as tuned]:
            flex = FlexFiller(tuned, vocabulary, width=method.width, lookup=lookup)
            return FlexDrafter(flex, lookup, threshold=method.threshold)
    return lookup or Drafter()
