"""Runs a benchmark. The contenders answer each case in turn, so a slow spell of the machine affects all alike."""

import logging
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from foredraft.bench.contender import Contender, RefusedError, Sampling, arrival_delays
from foredraft.bench.local import check_memory, identify_contender
from foredraft.bench.peer import Peer
from foredraft.bench.settings import BenchSettings
from foredraft.bench.store import Case, Run, Store
from foredraft.bench.worker import Worker
from foredraft.checkpoints import hub
from foredraft.data.prompts import Prompt
from foredraft.errors import ForedraftError
from foredraft.runtime.identity import Identity

_WARM_UP_TOKENS = 32

_log = logging.getLogger("foredraft")


def run_cases(
    store: Store, started: Sequence[Contender] = (), *, screen: bool = True
) -> Generator[tuple[int, int], None, None]:
    """Measure the cases that the store lacks. Once all is loaded, yield the number done and the total for each.

    Runs that share contenders can load them once, with `start_contenders`, and pass them as `started`.
    With `screen`, prompts that are too long are left out first, which costs each peer a prefill of the longest.
    """
    settings, finished = store.settings, store.cases.records
    if store.run and not _missing_cases(store, store.run):
        return store.check_identities(_identities(settings))
    with ExitStack() as stack:
        contenders = [each for each in started or start_contenders(settings, stack) if each.name in settings.names]
        descriptions = {contender.name: contender.description for contender in contenders}
        if store.run:
            store.check_identities(_identities(settings))
            run = store.resume(descriptions)
        else:
            run = store.begin(descriptions, _screen(settings, contenders if screen else ()), _identities(settings))
        missing, warm = _missing_cases(store, run), set()
        total = len(finished) + len(missing)
        for case in missing:
            yield len(finished), total
            if case.concurrency not in warm:
                warm_up(settings, contenders, case.concurrency)
                warm.add(case.concurrency)
            first = len(finished) % len(contenders)
            store.cases.add(_measure(settings, contenders[first:] + contenders[:first], case))
        yield total, total


def start_contenders(settings: BenchSettings, stack: ExitStack) -> list[Contender]:
    """Connect to the peers and load the methods. A dead peer or a lack of memory is found before any model loads."""
    peers = [stack.enter_context(closing(Peer(spec))) for spec in settings.peers]
    check_memory(settings.methods)
    workers = [stack.enter_context(closing(Worker(spec.name))) for spec in settings.methods]
    for worker, spec in zip(workers, settings.methods, strict=True):  # Each times its own passes, so they take turns.
        worker.load("foredraft.bench.local:LocalMethod", spec, max(settings.concurrencies), settings.timeline)
    return [*workers, *peers]


def warm_up(settings: BenchSettings, contenders: Sequence[Contender], concurrency: int) -> None:
    """Have each contender answer a group of short prompts, untimed."""
    prompts = [Prompt((f"Name {slot + 5} rivers and describe each.",)) for slot in range(concurrency)]
    sampling = Sampling(min(settings.max_tokens, _WARM_UP_TOKENS), settings.temperature, settings.seed)
    for contender in contenders:
        contender.attempt(prompts, [0.0] * concurrency, sampling)


def _identities(settings: BenchSettings) -> dict[str, Identity]:
    """Those of the methods whose models are on this machine, since a finished run can be read anywhere.

    The device that `auto` chose is in a contender's description, so that this process need not take a part of the GPU.
    """
    identities = {}
    for spec in settings.methods:
        with hub.offline(), suppress(ForedraftError):
            identities[spec.name] = identify_contender(spec, spec.options.get("device", "auto"))
    return identities


def _screen(settings: BenchSettings, contenders: Sequence[Contender]) -> list[str | None]:
    """Return why each prompt is skipped, or None. A prompt that one contender refuses is skipped for all."""
    skipped: list[str | None] = [None] * len(settings.prompts)
    for contender in contenders:
        usable = [index for index, reason in enumerate(skipped) if reason is None]
        refusals = contender.refusals([settings.prompts[index] for index in usable], settings.max_tokens)
        if len(refusals) == len(usable):
            raise ForedraftError(f"no prompt can be measured; {refusals[0]}")
        for position, reason in refusals.items():
            skipped[usable[position]] = reason
        if refusals:
            _log.warning("skipping %d of %d prompts; %s", len(refusals), len(skipped), next(iter(refusals.values())))
    if (count := skipped.count(None)) < (most := max(settings.concurrencies)):
        _log.warning("%d prompts are repeated to fill groups of %d, and copies may share cached work", count, most)
    return skipped


def _missing_cases(store: Store, run: Run) -> list[Case]:
    """Cut the prompts into groups, the last filled up from the start, and return those not yet measured."""
    usable = [index for index, reason in enumerate(run.skipped) if reason is None]
    done = {(case.repeat, *case.prompts) for case in store.cases.records}
    return [
        Case(concurrency=size, repeat=repeat, prompts=group, attempts={})
        for size in store.settings.concurrencies
        for repeat in range(store.settings.repeats)
        for start in range(0, len(usable), size)
        if (repeat, *(group := [usable[(start + slot) % len(usable)] for slot in range(size)])) not in done
    ]


def _measure(settings: BenchSettings, contenders: Sequence[Contender], case: Case) -> Case:
    prompts = [settings.prompts[index] for index in case.prompts]
    sampling = Sampling(settings.max_tokens, settings.temperature, settings.seed + case.prompts[0])
    delays = arrival_delays(len(prompts), settings.rate, sampling.seed)
    try:
        return replace(case, attempts={each.name: each.attempt(prompts, delays, sampling) for each in contenders})
    except RefusedError as error:
        _log.warning("skipping a case; %s", error)
        return replace(case, refusal=str(error))
