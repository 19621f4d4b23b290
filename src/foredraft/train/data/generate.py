"""The target answers the prompts in the engine's own loop, while a drafter that guesses nothing records its states."""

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
_SHARD_SECONDS = 30.0  # the most work that a kill can lose, besides the replies under way
_LOOP_CHECK_TOKENS = 16


class _Recorder(Drafter):
    def __init__(self) -> None:
        self.states: dict[Context, list[torch.Tensor]] = {}

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        for span in verified:
            if span.start == 0:  # also after a preemption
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
    """Replies in the order that they end. A loop is cut off, and so is each reply under way once there is `enough`."""
    recorder, scheduler = _Recorder(), Scheduler(pages, BATCH)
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
        scheduler.pool.forget_prefixes()  # the states of a reused prefix would go unrecorded
        # Without one finished reply or a long one, there would be nothing to show for the time.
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
    params = SamplingParams(temperature=temperature)
    return Sampler(params, prompt, seed=number, index=0, stop_tokens=(), grammar=None, backend=backend)


def store(samples: Iterable[Sample], corpus: Corpus) -> Iterator[Sample]:
    """Pass the samples on, and gather them into shards."""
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
    """None while the request is to go on."""
    if example.reply is not None:
        return example.reply if request.done else None
    if not (request.done or ending) and request.generated % _LOOP_CHECK_TOKENS:
        return None
    reply = request.tokens[len(example.prompt) :]
    end = loop_start(reply)
    return reply[:end] if request.done or ending or end else None
