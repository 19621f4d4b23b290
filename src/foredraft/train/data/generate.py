"""Generates the target's replies with the ordinary engine, which can record its hidden states on the way."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from foredraft.drafters.base import Context, Drafter, VerifiedTokens
from foredraft.engine.request import Outbox, Request
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.speculation import Speculation
from foredraft.engine.step import Engine
from foredraft.ops.protocol import Backend
from foredraft.params import SamplingParams
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.footprint import Planned
from foredraft.runtime.plan import MemoryPlan
from foredraft.sampling.sampler import Sampler
from foredraft.text.stream import TextStream
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.corpus import Corpus, Sample
from foredraft.train.data.examples import EncodedExample
from foredraft.train.data.repetition import LoopFinder

CPU_BATCH = 64
_SHARD_BYTES = 128 << 20
_SHARD_SECONDS = 30.0  # A killed run loses at most this much work, besides its unfinished replies.
_LOOP_CHECK_TOKENS = 16


class _Recorder(Drafter):
    """A drafter that proposes nothing, and keeps the hidden states that the engine shows it for each sequence."""

    def __init__(self) -> None:
        self.states: dict[Context, list[torch.Tensor]] = {}

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        for span in verified:
            if span.start == 0:  # This is a new sequence, or one that is recomputed after preemption.
                self.states[span.context] = []
            self.states[span.context].append(torch.from_numpy(span.states).bfloat16())


def full_batch_config(model: str, target: Planned) -> RuntimeConfig:
    """Returns the settings with which the target generates fastest.

    On a CPU, a full batch leaves no arithmetic to spare for drafts, so it decodes plainly.
    """
    on_gpu = target.backend.accelerated
    return RuntimeConfig(
        model=model,
        method="auto" if on_gpu else "plain",
        quantize=target.quantize,
        max_batch=None if on_gpu else CPU_BATCH,
        max_context=target.context,
        threads=target.backend.threads,
        device="cuda" if on_gpu else "cpu",  # Accelerate has made this process's own GPU the current one.
    )


def recording_engine(target: Planned, memory: MemoryPlan, layers: Sequence[int]) -> Engine:
    """Loads the target into an engine whose replies come with the hidden states after these layers."""
    decoder = target.decoder(memory.pages, layers, memory.transient)
    scheduler = Scheduler(memory.pages, memory.max_batch, decoder.cache.prefill_rows, transient=decoder.cache.transient)
    return Engine(decoder, scheduler, Speculation(drafter=_Recorder(), max_depth=0, max_rows=0))


def generate_replies(
    engine: Engine,
    tokenizer: Tokenizer,
    encoded: Iterable[EncodedExample],
    enough: Callable[[], bool] = lambda: False,
    temperature: float = 0,
) -> Iterator[Sample]:
    """Yields a sample for each example, in the order in which their replies finish.

    An example that brings its own reply is at most prefilled. A reply that falls into a loop is cut where the loop
    starts. Once `enough()` returns True, the unfinished replies are yielded as they stand and generation stops.
    """
    scheduler, drafter = engine.scheduler, engine.speculation.drafter
    recorder = drafter if isinstance(drafter, _Recorder) else None
    params, waiting, stop_tokens = SamplingParams(), iter(encoded), tokenizer.end_tokens(engine.target.config)
    active: dict[Request, tuple[EncodedExample, LoopFinder]] = {}

    def submit(example: EncodedExample) -> None:
        text = example.prompt if example.reply is None else [*example.prompt, *example.reply][:-1]
        request = Request(
            text,
            params,
            index=0,
            max_length=example.max_length if example.reply is None else len(text) + 1,
            stop_tokens=stop_tokens,
            sampler=sampler_for(example.number, text, temperature, engine.target.backend),
            text=TextStream(tokenizer, (), ()),
            outbox=Outbox(),
        )
        active[request] = example, LoopFinder()
        if example.reply is None or recorder:
            scheduler.waiting.append(request)
        else:
            request.done = True

    longest = 0
    while True:
        while len(active) < scheduler.max_batch and (example := next(waiting, None)):
            submit(example)
        if not active:
            return
        engine.step()
        if recorder:
            scheduler.pool.forget_prefixes()  # A prefix cache hit would skip tokens whose hidden states are needed.
        # Stop early only once some reply has finished or is long enough, so that there is always data to train on.
        longest = max(longest, *(_LOOP_CHECK_TOKENS if request.done else request.generated for request in active))
        ending = longest >= _LOOP_CHECK_TOKENS and enough()
        for request, (example, loops) in list(active.items()):
            if request.outbox and isinstance(error := request.outbox[-1], BaseException):
                raise error
            if reply := _reply(request, example, loops, ending):
                request.done = True
                del active[request]
                tokens = torch.tensor(example.prompt + reply)
                states = torch.cat(recorder.states.pop(request.context)) if recorder else torch.empty(len(tokens), 0)
                looped = len(reply) < request.generated and example.reply is None
                yield Sample(example.number, tokens, len(example.prompt), states[: len(tokens) - 1], looped)
        if ending:
            return


def sampler_for(number: int, prompt: Sequence[int], temperature: float, backend: Backend) -> Sampler:
    """Returns a sampler seeded with the example's number, so that a replay draws the same noise as generation did."""
    params = SamplingParams(temperature=temperature)
    return Sampler(params, prompt, seed=number, index=0, stop_tokens=(), grammar=None, backend=backend)


def store(samples: Iterable[Sample], corpus: Corpus) -> None:
    """Writes the samples to the corpus in shards, as they come."""
    shard: list[Sample] = []
    size, started = 0, time.monotonic()
    for sample in samples:
        is_due = size > _SHARD_BYTES or time.monotonic() - started > _SHARD_SECONDS
        if shard and (is_due or sample.states.shape[1] != shard[0].states.shape[1]):
            corpus.add(shard, time.monotonic() - started)
            shard, size, started = [], 0, time.monotonic()
        shard.append(sample)
        size += sample.nbytes
    if shard:
        corpus.add(shard, time.monotonic() - started)


def _reply(request: Request, example: EncodedExample, loops: LoopFinder, ending: bool) -> list[int] | None:
    """Returns the tokens of the reply if the request should end now, and None if it should keep decoding.

    Loops are looked for at fixed lengths, so that the cut does not depend on how many tokens each step accepted.
    """
    if example.reply is not None:
        return example.reply if request.done else None
    is_over = request.done or ending
    lengths = range(loops.checked + _LOOP_CHECK_TOKENS, request.generated + 1, _LOOP_CHECK_TOKENS)
    if not (lengths or is_over):
        return None
    reply = request.tokens[len(example.prompt) :]
    for length in [*lengths, len(reply)] if is_over else lengths:
        if end := loops.loop_start(reply[:length]):
            return reply[:end]
    return reply if is_over else None
