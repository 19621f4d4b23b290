"""Chooses the draft model for a target and a method, and explains why another cannot be used."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

from foredraft.checkpoints import hub
from foredraft.checkpoints.files import HubDownError
from foredraft.drafters.loading.kinds import KINDS, open_drafter, open_drafters
from foredraft.drafters.loading.protocol import DraftSource, Target, UnavailableError
from foredraft.drafters.loading.registered import registered_for
from foredraft.engine.planner import best_chain_rate
from foredraft.errors import ForedraftError
from foredraft.methods import METHODS, Method
from foredraft.models.family import PublishedDrafter
from foredraft.models.partners import Repays, SmallModel
from foredraft.models.published import find_published
from foredraft.models.source import ModelFiles
from foredraft.runtime.devices import Hardware
from foredraft.runtime.footprint import Planned

# On an H100, a pass takes 5.8 ms for Qwen3-8B's 36 layers in bf16, and 1.15 ms for the 0.6B's 28 layers in 8 bits.
_LAYER_SECONDS, _BYTES_PER_SECOND = 35e-6, 3.3e12
_TRANSLATING_SECONDS = 0.5e-3  # An estimate of the host's work between two passes, during which the GPU waits.
_ACCURACY, _TRANSLATED_ACCURACY = 0.7, 0.55
_LEAST_SPEEDUP = 1.15  # A smaller forecast is not worth a download and the memory.


def choose_drafter(
    target: Target,
    draft: str | os.PathLike[str] | None,
    method: Method,
    check_room: Callable[[DraftSource], object] = lambda source: None,
) -> DraftSource | None:
    """The draft model that `draft` names, or else the target's default, or None if the method can do without.

    Its weights are downloaded only after `check_room` has returned without raising an error. Each default is tried in
    turn, but once the hub has failed to answer, only those that are in the cache.
    """

    def fetched(candidates: Sequence[DraftSource]) -> DraftSource:
        source = _first_suitable(candidates, target, method)
        check_room(source)
        source.fetch(target, method)
        return source

    if draft is not None:
        return fetched(open_drafters(draft))
    failures: list[ForedraftError] = []
    hub_is_down = False
    for find in _finders(target, method):
        default = None
        try:
            with hub.offline() if hub_is_down else nullcontext():
                if default := find():
                    fetched([default])
                    _announce(f"with {default.name}", failures)
                    return default
        except ForedraftError as error:
            if not (hub_is_down and _needed_hub(error)):
                failures.append(ForedraftError(f"{default.name} cannot be used: {error}") if default else error)
            hub_is_down |= _needed_hub(error)
    if failures and not method.lookup:
        raise failures[0]
    _announce("by lookup alone", failures)
    if method.kinds and not method.lookup:
        wanted = " or ".join(dict.fromkeys(kind.kind for kind in method.draft_kinds()))
        raise ForedraftError(
            f"No drafter is known for {target.source.name}; name {wanted} with draft (--draft), or use the lookup or "
            "auto method. `foredraft train` makes drafters for dflash, d2sd and flexdraft."
        )
    return None


def repays_on_gpu(planned: Planned, hardware: Hardware, method: Method) -> Repays | None:
    """`Target.repays`, if both models would be on a GPU and the method can do without a small model."""
    if not (hardware.target.accelerated and hardware.drafter.accelerated and method.lookup):
        return None
    source = planned.source

    def repays(model: SmallModel) -> bool:
        weight_bytes = source.weight_bytes(planned.backend, planned.quantize, planned.spec)
        active_bytes = weight_bytes * source.active_parameter_count / source.parameter_count
        return _gpu_speedup(model, len(source.config.layers), active_bytes) >= _LEAST_SPEEDUP

    return repays


def _gpu_speedup(model: SmallModel, target_layers: int, target_bytes: float) -> float:
    """What a chain from this model, in 8 bits, should gain for one request.

    A pass costs the launches of its layers and the reading of its weights, so many small layers are slow.
    """
    verifying = target_layers * _LAYER_SECONDS + target_bytes / _BYTES_PER_SECOND
    drafting = model.layers * _LAYER_SECONDS + model.parameters / _BYTES_PER_SECOND
    drafting += model.translates * _TRANSLATING_SECONDS
    accuracy = _TRANSLATED_ACCURACY if model.translates else _ACCURACY
    return verifying * best_chain_rate(accuracy, lambda depth: verifying + depth * drafting)


def name_default_drafter(target: Target) -> str | None:
    """The name of the drafter that `auto` tries first, whether or not it can be opened now."""
    try:
        return next((source.name for find in _finders(target, METHODS["auto"]) if (source := find())), None)
    except UnavailableError as error:
        return error.name


def check_placement(source: DraftSource, method: Method, hardware: Hardware) -> None:
    """Refuse to separate the target from a drafter that runs inside it."""
    apart = method.overlap == "always" or hardware.draft_threads or hardware.drafter is not hardware.target
    if apart and not source.runs_apart:
        raise ForedraftError(
            f"{source.name} drafts in the target's own layers; drop overlap, draft_threads and draft_device."
        )


def _finders(target: Target, method: Method) -> Iterator[Callable[[], DraftSource | None]]:
    """The ways to find a default drafter, in order of preference."""
    yield partial(_trained_here, method, target)
    yield from (partial(_open_published, each) for each in find_published(target.source) if method.uses(each.kind))
    yield from (partial(kind.default_for, target) for kind in method.draft_kinds())


def _trained_here(method: Method, target: Target) -> DraftSource | None:
    """The latest drafter that was trained on this machine for these weights, and was found to help."""
    kinds = method.draft_kinds()
    sources = map(open_drafter, registered_for(target) if kinds else ())
    return next((source for source in sources if type(source) in kinds), None)


def _open_published(published: PublishedDrafter) -> DraftSource | None:
    try:
        return KINDS[published.kind].open(ModelFiles(published.name))
    except ForedraftError as error:
        raise UnavailableError("published", published.name, error) from error


def _needed_hub(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, HubDownError) or _needed_hub(error.__cause__))


def _announce(outcome: str, failures: Sequence[ForedraftError]) -> None:
    """Say in one notice why the preferred drafters were passed over, if any was."""
    if failures:
        logging.getLogger("foredraft").warning("Drafting %s. %s", outcome, " ".join(map(str, failures)))


def _first_suitable(candidates: Sequence[DraftSource], target: Target, method: Method) -> DraftSource:
    """The first candidate that the method can use and that suits the target. Otherwise the first one's error."""
    errors = []
    for source in candidates:
        if type(source) in method.draft_kinds():
            try:
                source.check(target, method)
                return source
            except ForedraftError as error:
                errors.append(error)
    if errors:
        raise errors[0]
    found = candidates[0]
    methods = ", ".join(name for name, other in METHODS.items() if type(found) in other.draft_kinds())
    raise ForedraftError(f"{found.name} is {found.kind}, which {method.name} cannot use; use one of {methods}.")
