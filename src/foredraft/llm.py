"""The public face of the engine."""

import logging
import secrets
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

from foredraft.engine.driver import Driver
from foredraft.engine.request import Outbox, Request
from foredraft.engine.swarm import Swarm
from foredraft.engine.timeline import Span
from foredraft.errors import ForedraftError
from foredraft.hardware import Wishes
from foredraft.loading import Limits, end_tokens, load
from foredraft.methods import MethodSettings, choose_method
from foredraft.ops.cuda.stream import release_memory
from foredraft.ops.rows import PAGE_SIZE
from foredraft.pairing import ModelName
from foredraft.params import (
    DEFAULT_MAX_BATCH,
    LARGEST_MAX_BATCH,
    SamplingParams,
    SMCParams,
    check_int,
    check_quantize,
    with_defaults,
)
from foredraft.results import Piece, Result
from foredraft.sampling.grammar import Grammars
from foredraft.sampling.sampler import Sampler, is_greedy
from foredraft.text.stream import TextStream
from foredraft.text.tokenizer import TooLongError

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model that is ready to answer. Calls from several threads share one running batch.

    Args:
        model: A hub name, a folder or a GGUF file.
        method: plain, lookup, chain, tree, minedraft, smc, dflash, d2sd, flexdraft or auto; or a settings object.
        draft: A small model or a trained drafter, named in the same ways. None picks a known one.
        draft_tokens: A fixed depth for every draft. None lets the engine choose, step by step.
        acceptance: match, which gives plain decoding's text, or rejection.
        overlap: Keep two batches, and draft one while the other is verified.
        quantize: "int8" or "int4" to hold the model in so many bits.
        max_batch: The most requests that run at once. The others wait.
        max_context: The most tokens in a prompt and its reply. None is as many as the model and memory allow.
        cache_tokens: The size of the KV cache. None sizes it from free memory.
        threads: None is one for each core that the process may use.
        device: auto, cpu, cuda, cuda:N, reference, or another of PyTorch's devices for the reference back end.
        draft_device: The same for the drafter. None is the target's.
        draft_threads: How many of `threads` are the drafter's alone. None splits them only while two batches overlap.
        cuda_graphs: On a GPU, capture each size of pass once and replay it.
        row_invariant: On a GPU, use the kernels with which a seed gives the same text under every exact method.
    """

    def __init__(
        self,
        model: ModelName,
        *,
        method: str | MethodSettings = "auto",
        draft: ModelName | None = None,
        draft_tokens: int | None = None,
        acceptance: str = "match",
        overlap: bool = False,
        quantize: str | None = None,
        max_batch: int = DEFAULT_MAX_BATCH,
        max_context: int | None = None,
        cache_tokens: int | None = None,
        threads: int | None = None,
        device: str = "auto",
        draft_device: str | None = None,
        draft_threads: int | None = None,
        cuda_graphs: bool = False,
        row_invariant: bool = False,
    ) -> None:
        chosen = choose_method(
            method,
            draft_tokens=draft_tokens,
            acceptance=acceptance,
            overlap=overlap,
            draft=draft,
            draft_device=draft_device,
            draft_threads=draft_threads,
        )
        limits = Limits(
            max_batch=check_int("max_batch", max_batch, 1, LARGEST_MAX_BATCH),
            max_context=None if max_context is None else check_int("max_context", max_context, 2),
            cache_tokens=None if cache_tokens is None else check_int("cache_tokens", cache_tokens, 2, 2**28),
        )
        wishes = Wishes(
            device=device,
            draft_device=draft_device,
            threads=threads,
            draft_threads=draft_threads,
            cuda_graphs=cuda_graphs,
            row_invariant=row_invariant,
        )
        loaded = load(model, draft, chosen, wishes, limits, quantize=check_quantize(quantize))
        self._driver = Driver(loaded.engine)
        self._method = chosen
        self._on_gpu = loaded.on_gpu
        self._told_of_greedy = False
        self._config = loaded.engine.target.config
        self._tokenizer = loaded.tokenizer
        self._max_context = loaded.max_context
        self._page_bytes = loaded.page_bytes
        self._eos_tokens = end_tokens(self._config, self._tokenizer)
        self._grammars = Grammars(self._tokenizer, self._config.vocab_size, self._eos_tokens)
        self._facts = {
            "method": chosen.name,
            "draft": loaded.draft_name,
            "backend": loaded.engine.target.backend.name,
            "threads": loaded.engine.target.backend.threads,
            "weight_bytes": loaded.weight_bytes,
        }

    def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Result]:
        """Continue raw text or token ids. Results come prompt by prompt, and then by `index`."""
        prompts = _as_list("prompts", [prompts] if isinstance(prompts, str) else prompts)
        if any(isinstance(prompt, Integral) for prompt in prompts):
            raise ForedraftError("A flat list of token ids is ambiguous; wrap it in a list, as in [[1, 2, 3]].")
        if any(isinstance(prompt, Mapping) or _is_conversation(prompt) for prompt in prompts):
            raise ForedraftError("generate takes text or token ids; give conversations to chat.")
        return self._complete([self._encode(prompt) for prompt in prompts], params, continues=True)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Result]:
        """Answer conversations, each a list of {"role": ..., "content": ...}. Results come as from `generate`."""
        several = _as_list("conversations", [conversations] if _is_conversation(conversations) else conversations)
        if not all(map(_is_conversation, several)):
            raise ForedraftError("A conversation is a list of messages; use [{'role': 'user', 'content': 'Hello'}].")
        prompts = [self._encode(conversation, chat_template, chat_template_kwargs) for conversation in several]
        return self._complete(prompts, params, continues=False)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """Yield the reply to one prompt or conversation as it is made. Closing the generator cancels the request."""
        tokens = self._encode(prompt, chat_template, chat_template_kwargs)
        return self._stream(tokens, params, continues=not _is_conversation(prompt))

    def reset_prefix_cache(self) -> None:
        """Forget the cached prefixes, so that the next prompts are read from their start."""
        self._driver.between_steps(lambda: self._driver.engine.scheduler.pool.forget_prefixes())

    def close(self) -> None:
        """Free the models and the cache."""
        self._driver.close()
        if self._on_gpu:
            release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self) -> dict[str, Any]:
        return self._facts | {"cache_bytes": self._driver.engine.scheduler.pool.touched * self._page_bytes}

    def _timeline(self) -> list[Span]:
        """A list to which the engine adds its spans from now on."""
        return self._driver.engine.timeline.start()

    def _encode(
        self,
        prompt: Prompt | Conversation,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        if _is_conversation(prompt):
            tokens = self._tokenizer.encode_chat(prompt, chat_template, chat_template_kwargs, self._max_context)
        elif chat_template is not None or chat_template_kwargs:
            raise ForedraftError("A chat template applies only to a conversation; give a list of messages.")
        elif isinstance(prompt, str):
            tokens = self._tokenizer.encode(prompt, self._max_context) if prompt else []
        else:
            tokens = _as_list("A prompt", prompt)
        if not tokens:
            raise ForedraftError("The prompt is empty; give some text or token ids.")
        if len(tokens) >= self._max_context:
            window = " (the model's sliding window)" if self._max_context == self._config.sliding_window else ""
            raise TooLongError(
                f"The prompt has {len(tokens)} tokens, and the context holds {self._max_context}{window} with the "
                f"reply; shorten it to at most {self._max_context - 1}."
            )
        return [self._check_token("a prompt's token id", token) for token in tokens]

    def _check_token(self, name: str, token: object) -> int:
        return check_int(name, token, 0, self._config.vocab_size - 1)

    def _requests(
        self,
        prompt: list[int],
        params: object,
        outbox: Outbox | None = None,
        *,
        continues: bool,
        frame: str | None = None,
        spelled: Collection[int] = (),
        reuses_prefix: bool = True,
    ) -> list[Request]:
        """One request for each sample. `continues` says that the reply carries on the prompt's own text.

        Without an `outbox` each has its own. `frame` is for `Grammars.start`, and `spelled` for `TextStream`.
        """
        if not isinstance(params, SamplingParams | None):
            raise ForedraftError(f"params must be a SamplingParams, not {type(params).__name__}.")
        params = with_defaults(params or SamplingParams(), self._config.sampling_defaults)
        for token in params.logit_bias or ():
            self._check_token("a token id in logit_bias", token)
        stop_tokens = {self._check_token("each of stop_token_ids", token) for token in params.stop_token_ids}
        if not params.ignore_eos:
            stop_tokens |= self._eos_tokens
        seed = secrets.randbits(64) if params.seed is None else params.seed
        max_length = min(self._max_context, len(prompt) + (params.max_tokens or self._max_context))
        smc = self._method.smc(params.smc) if params.speculate else None
        if smc and is_greedy(params):
            smc = None
            if not self._told_of_greedy:
                self._told_of_greedy = True
                logging.getLogger("foredraft").warning("A greedy request is decoded exactly, without SMC-SD.")
        if smc:
            params, max_length = replace(params, smc=smc), self._room_for_particles(smc, len(prompt), max_length)
        grammar = self._grammars.start(params.structured_outputs, frame) if params.structured_outputs or frame else None
        return [
            (Swarm if smc else Request)(
                prompt,
                params,
                index=index,
                max_length=max_length,
                stop_tokens=stop_tokens,
                sampler=Sampler(
                    params,
                    prompt,
                    seed=seed,
                    index=index,
                    stop_tokens=stop_tokens,
                    grammar=grammar.copy() if grammar and index else grammar,
                    backend=self._driver.engine.target.backend,
                ),
                text=TextStream(self._tokenizer, prompt if continues else (), params.stop, spelled),
                outbox=Outbox() if outbox is None else outbox,
                reuses_prefix=reuses_prefix,
            )
            for index in range(params.n)
        ]

    def _method_of(self, request: Request) -> str:
        """The name of what decodes this request, which may have asked for something else than the rest."""
        if isinstance(request, Swarm):
            return "smc"
        return "plain" if not request.params.speculate else "chain" if self._method.particles else self._method.name

    def _room_for_particles(self, smc: SMCParams, prompt_length: int, max_length: int) -> int:
        """The length up to which the cache holds a reply with all of its particles' tails."""
        engine = self._driver.engine
        if engine.speculation.particles is None:
            raise ForedraftError("SMC-SD needs a small model to draft with; use method='smc', or drop smc.")
        tails = smc.particles * (min(smc.max_lag, max_length - prompt_length) + (smc.draft_tokens or 0) + 1)
        if (room := engine.scheduler.pool.size * PAGE_SIZE - tails) <= prompt_length:
            raise ForedraftError(
                f"The particles may need {tails} tokens of cache beside the prompt, which it does not hold; raise "
                "cache_tokens, or lower particles or max_lag."
            )
        return min(max_length, room)

    def _stream(
        self, prompt: list[int], params: SamplingParams | None, *, continues: bool, reuses_prefix: bool = True
    ) -> Generator[Piece, None, None]:
        """Checks the request at once, and submits it when the first piece is asked for."""
        outbox = Outbox()
        requests = self._requests(prompt, params, outbox, continues=continues, reuses_prefix=reuses_prefix)

        def pieces() -> Generator[Piece, None, None]:
            try:
                self._driver.submit(requests)
                yield from self._read(outbox, len(requests))
            finally:
                self._driver.cancel(requests)

        return pieces()

    def _complete(self, prompts: list[list[int]], params: Params, *, continues: bool) -> list[Result]:
        each = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ForedraftError(f"There are {len(each)} params for {len(prompts)} prompts; give one, or one each.")
        groups = [self._requests(*pair, Outbox(), continues=continues) for pair in zip(prompts, each, strict=True)]
        requests = [request for group in groups for request in group]
        try:
            self._driver.submit(requests)
            results: list[Result] = []
            for group in groups:
                finished = [piece.result for piece in self._read(group[0].outbox, len(group)) if piece.result]
                results += sorted(finished, key=lambda result: result.index)
            return results
        finally:
            self._driver.cancel(requests)

    def _read(self, outbox: Outbox, samples: int) -> Generator[Piece, None, None]:
        while samples:
            piece = self._driver.next_piece(outbox)
            samples -= piece.result is not None
            yield piece


def _is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _as_list(name: str, value: Any) -> list[Any]:
    """Takes tuples, arrays, tensors and iterators too."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
        raise ForedraftError(f"{name} cannot be a {type(value).__name__}; give a list.")
    return list(value)
