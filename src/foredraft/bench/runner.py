"""Runs a benchmark: every contender answers each case in turn, so that a slow spell falls on all alike."""

import logging
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from foredraft.bench.contender import Contender, RefusedError, Sampling, arrival_delays
from foredraft.bench.local import LocalMethod, check_memory
from foredraft.bench.peer import Peer
from foredraft.bench.settings import Settings
from foredraft.bench.store import Case, Store
from foredraft.data.prompts import Prompt
from foredraft.errors import ForedraftError

WARM_UP_TOKENS = 32

_log = logging.getLogger("foredraft")


@dataclass(frozen=True)
class _Planned:
    concurrency: int
    repeat: int
    prompts: list[int]


def run_cases(
    settings: Settings, store: Store, started: Sequence[Contender] = ()
) -> Generator[tuple[int, int], None, None]:
    """Measures the cases that the store lacks. Yields how many are done and of how many, from when all is loaded.

    Runs that share contenders can load them once, with `start_contenders`, and give them as `started`.
    """
    if store.run and not _remaining(_plan(settings, store.run.skipped), store):
        return
    with ExitStack() as stack:
        contenders = [each for each in started or start_contenders(settings, stack) if each.name in settings.names]
        descriptions = {contender.name: contender.description for contender in contenders}
        if store.run:
            store.check_resumable(descriptions)
        else:
            store.begin(descriptions, _screen(settings, contenders))
        assert store.run
        plan = _plan(settings, store.run.skipped)
        warm = set()
        for number, planned in _remaining(plan, store):
            yield len(store.cases), len(plan)
            if planned.concurrency not in warm:
                _warm_up(settings, contenders, planned.concurrency)
                warm.add(planned.concurrency)
            first = number % len(contenders)
            store.add(_measure(settings, contenders[first:] + contenders[:first], planned))
        yield len(plan), len(plan)


def start_contenders(settings: Settings, stack: ExitStack) -> list[Contender]:
    """Does the quick checks first, so that a dead peer or a lack of memory is known before any model loads."""
    peers = [stack.enter_context(closing(Peer(spec))) for spec in settings.peers]
    check_memory(settings.methods)
    methods = [stack.enter_context(closing(LocalMethod(spec))) for spec in settings.methods]
    for method in methods:  # one at a time: each may download, and may time its own passes
        method.load(max(settings.concurrencies), timeline=settings.timeline)
    return [*methods, *peers]


def _screen(settings: Settings, contenders: Sequence[Contender]) -> list[str | None]:
    """A prompt that one contender cannot take is left out for all."""
    skipped: list[str | None] = [None] * len(settings.prompts)
    for contender in contenders:
        kept = [index for index, reason in enumerate(skipped) if reason is None]
        refusals = contender.refusals([settings.prompts[index] for index in kept], settings.max_tokens)
        if len(refusals) == len(kept):
            raise ForedraftError(f"no prompt can be measured; {refusals[0]}")
        for position, reason in refusals.items():
            skipped[kept[position]] = reason
        if refusals:
            _log.warning("skipping %d of %d prompts; %s", len(refusals), len(skipped), next(iter(refusals.values())))
    if (count := skipped.count(None)) < (most := max(settings.concurrencies)):
        _log.warning("%d prompts are repeated to fill groups of %d, and copies may share cached work", count, most)
    return skipped


def _plan(settings: Settings, skipped: Sequence[str | None]) -> list[_Planned]:
    """Cuts the prompts into groups. The last is filled up with prompts from the start."""
    kept = [index for index, reason in enumerate(skipped) if reason is None]
    return [
        _Planned(size, repeat, [kept[(start + slot) % len(kept)] for slot in range(size)])
        for size in settings.concurrencies
        for repeat in range(settings.repeats)
        for start in range(0, len(kept), size)
    ]


def _remaining(plan: Sequence[_Planned], store: Store) -> list[tuple[int, _Planned]]:
    done = {(case.repeat, *case.prompts) for case in store.cases}
    return [(number, planned) for number, planned in enumerate(plan) if (planned.repeat, *planned.prompts) not in done]


def _warm_up(settings: Settings, contenders: Sequence[Contender], concurrency: int) -> None:
    prompts = [Prompt((f"Name {slot + 5} rivers and describe each.",)) for slot in range(concurrency)]
    tokens = min(settings.max_tokens, WARM_UP_TOKENS)
    sampling = Sampling(max_tokens=tokens, temperature=settings.temperature, seed=settings.seed)
    for contender in contenders:
        contender.attempt(prompts, [0.0] * concurrency, sampling)


def _measure(settings: Settings, contenders: Sequence[Contender], planned: _Planned) -> Case:
    prompts = [settings.prompts[index] for index in planned.prompts]
    seed = settings.seed + planned.prompts[0]
    sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature, seed=seed)
    delays = arrival_delays(len(prompts), settings.rate, seed)
    try:
        attempts = {contender.name: contender.attempt(prompts, delays, sampling) for contender in contenders}
    except RefusedError as error:
        _log.warning("skipping a case; %s", error)
        return Case(**vars(planned), attempts={}, refusal=str(error))
    return Case(**vars(planned), attempts=attempts)
