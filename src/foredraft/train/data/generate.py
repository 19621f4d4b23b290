"""Generates the target's replies with the ordinary engine, and records its hidden states on the way."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch

from foredraft.drafters.base import Context, Drafter, VerifiedTokens
from foredraft.engine.request import Outbox, Request
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.speculation import Speculation
from foredraft.engine.step import Engine
from foredraft.models.decoder import Decoder
from foredraft.ops.protocol import Backend
from foredraft.params import SamplingParams
from foredraft.sampling.sampler import Sampler
from foredraft.text.stream import TextStream
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.corpus import Corpus, Sample
from foredraft.train.data.examples import EncodedExample
from foredraft.train.data.repetition import loop_start

BATCH = 64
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


def generate_replies(
    target: Decoder,
    pages: int,
    tokenizer: Tokenizer,
    stop_tokens: Collection[int],
    encoded: Iterable[EncodedExample],
    enough: Callable[[], bool] = lambda: False,
    temperature: float = 0,
) -> Iterator[Sample]:
    """Yields a sample for each example, in the order in which their replies finish.

    An example that brings its own reply is only prefilled. A reply that falls into a loop is cut where the loop starts.
    Once `enough()` returns True, the unfinished replies are yielded as they stand and generation stops.
    """
    recorder = _Recorder()
    scheduler = Scheduler(pages, BATCH, target.cache.prefill_rows, transient=target.cache.transient)
    engine = Engine(target, scheduler, Speculation(drafter=recorder, max_depth=0, max_rows=0))
    params, waiting = SamplingParams(), iter(encoded)
    active: dict[Request, EncodedExample] = {}

    def submit(example: EncodedExample) -> None:
        text = example.prompt if example.reply is None else [*example.prompt, *example.reply][:-1]
        request = Request(
            text,
            params,
            index=0,
            max_length=example.max_length if example.reply is None else len(text) + 1,
            stop_tokens=stop_tokens,
            sampler=sampler_for(example.number, text, temperature, target.backend),
            text=TextStream(tokenizer, (), ()),
            outbox=Outbox(),
        )
        active[request] = example
        scheduler.waiting.append(request)

    longest = 0
    while True:
        while len(active) < BATCH and (example := next(waiting, None)):
            submit(example)
        if not active:
            return
        engine.step()
        scheduler.pool.forget_prefixes()  # A prefix cache hit would skip tokens whose hidden states are needed.
        # Stop early only once some reply has finished or is long enough, so that there is always data to train on.
        longest = max(longest, *(_LOOP_CHECK_TOKENS if request.done else request.generated for request in active))
        ending = longest >= _LOOP_CHECK_TOKENS and enough()
        for request, example in list(active.items()):
            if request.outbox and isinstance(error := request.outbox[-1], BaseException):
                raise error
            if reply := _reply(request, example, ending):
                request.done = True
                del active[request]
                tokens = torch.tensor(example.prompt + reply)
                states = torch.cat(recorder.states.pop(request.context))[: len(tokens) - 1]
                looped = len(reply) < request.generated and example.reply is None
                yield Sample(example.number, tokens, len(example.prompt), states, looped)
        if ending:
            return


def sampler_for(number: int, prompt: Sequence[int], temperature: float, backend: Backend) -> Sampler:
    """Returns a sampler seeded with the example's number, so that a replay draws the same noise as generation did."""
    params = SamplingParams(temperature=temperature)
    return Sampler(params, prompt, seed=number, index=0, stop_tokens=(), grammar=None, backend=backend)


def store(samples: Iterable[Sample], corpus: Corpus) -> Iterator[Sample]:
    """Yields the samples unchanged, and meanwhile writes them to the corpus in shards."""
    shard: list[Sample] = []
    size, started = 0, time.monotonic()
    for sample in samples:
        shard.append(sample)
        size += sample.states.nbytes
        if size > _SHARD_BYTES or time.monotonic() - started > _SHARD_SECONDS:
            corpus.add(shard, time.monotonic() - started)
            shard, size, started = [], 0, time.monotonic()
        yield sample
    if shard:
        corpus.add(shard, time.monotonic() - started)


def _reply(request: Request, example: EncodedExample, ending: bool) -> list[int] | None:
    """Returns the tokens of the reply if the request should end now, and None if it should keep decoding."""
    if example.reply is not None:
        return example.reply if request.done else None
    if not (request.done or ending) and request.generated % _LOOP_CHECK_TOKENS:
        return None
    reply = request.tokens[len(example.prompt) :]
    end = loop_start(reply)
    return reply[:end] if request.done or ending or end else None
