"""A loaded model with its engine. `LLM`, the commands, the server and the benchmark all drive this one class."""

import logging
import secrets
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self, TypeGuard

from foredraft.engine.driver import Driver
from foredraft.engine.request import Outbox, Request
from foredraft.engine.smc.request import SMCRequest, max_length_with_particles
from foredraft.engine.step import Engine
from foredraft.engine.timeline import Span
from foredraft.errors import ForedraftError
from foredraft.params import (
    SamplingParams,
    SMCParams,
    check_ints,
    with_defaults,
    with_effort,
)
from foredraft.results import Piece, Result
from foredraft.runtime.config import RuntimeConfig, Surroundings
from foredraft.runtime.startup import load
from foredraft.sampling.grammar import Grammar
from foredraft.sampling.sampler import Sampler, is_greedy
from foredraft.sampling.structured.compiler import DEFAULT_SECONDS, Grammars
from foredraft.sampling.structured.reply import reply_grammar
from foredraft.sampling.structured.spec import GrammarSpec
from foredraft.sampling.thinking_budget import ThinkingBudget, unparsed_layout
from foredraft.text.messages import ContinuedPrompt, chat_prompt
from foredraft.text.reply_formats import ReplyLayout
from foredraft.text.speller import Speller
from foredraft.text.stream import TextStream
from foredraft.text.tokenizer import TooLongError

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
OnPrefill = Callable[[int, int], None]
"""Is told how many tokens of a long prompt have been read and how many it has. Its last call gives all as read."""


class Runtime:
    """Turns prompts into requests, submits them to the engine, and hands back what it makes."""

    def __init__(self, config: RuntimeConfig, surroundings: Surroundings | None = None) -> None:
        loaded = load(config, surroundings or Surroundings())
        self.driver = Driver(loaded.engine)
        self.method = loaded.method
        self.particle_drafter = loaded.particle_drafter
        """The drafter for SMC-SD requests, or None if this runtime cannot serve them."""
        self._on_gpu = loaded.on_gpu
        self._told_of_greedy = False
        self.model_config = loaded.engine.target.config
        self.tokenizer = loaded.tokenizer
        self.max_context = loaded.memory.max_context
        self.max_batch = loaded.memory.max_batch
        self.card = loaded.card
        self.planned_bytes = loaded.memory.planned_bytes
        self.saves_prefixes = loaded.engine.scheduler.saved is not None
        self.page_bytes = loaded.memory.page_bytes
        self._eos_tokens = self.tokenizer.end_tokens(self.model_config)
        self.grammars = Grammars(self.tokenizer, self.model_config.vocab_size, self._eos_tokens)
        self._facts = {
            "method": self.method.name,
            "draft": loaded.draft_name,
            "backend": loaded.engine.target.backend.name,
            "threads": loaded.engine.target.backend.threads,
            "weight_bytes": loaded.weight_bytes,
        }

    @property
    def engine(self) -> Engine:
        return self.driver.engine

    def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Result]:
        """Continue raw text or token ids. Results come prompt by prompt, and then by `index`."""
        prompts = _as_list("prompts", [prompts] if isinstance(prompts, str) else prompts)
        if any(isinstance(prompt, Integral) for prompt in prompts):
            raise ForedraftError("A flat list of token ids is ambiguous; wrap it in a list, as in [[1, 2, 3]].")
        if any(isinstance(prompt, Mapping) or _is_conversation(prompt) for prompt in prompts):
            raise ForedraftError("generate takes text or token ids; give conversations to chat.")
        return self._complete([self.encode(prompt) for prompt in prompts], params, continues=True)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> list[Result]:
        """Answer conversations, each a list of {"role": ..., "content": ...}. Results come as from `generate`."""
        several = _as_list("conversations", [conversations] if _is_conversation(conversations) else conversations)
        if not all(map(_is_conversation, several)):
            raise ForedraftError("A conversation is a list of messages; use [{'role': 'user', 'content': 'Hello'}].")
        prompts = [self.encode(each, chat_template, chat_template_kwargs, parse_special) for each in several]
        with_budget = partial(self._with_effort, chat_template, chat_template_kwargs)
        params = list(map(with_budget, params)) if isinstance(params, list | tuple) else with_budget(params)
        return self._complete(prompts, params, continues=False)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        parse_special: bool = False,
        on_prefill: OnPrefill | None = None,
    ) -> Generator[Piece, None, None]:
        """Yield the reply to one prompt or conversation as it is made. Closing the generator cancels the request."""
        tokens = self.encode(prompt, chat_template, chat_template_kwargs, parse_special)
        params = self._with_effort(chat_template, chat_template_kwargs, params)
        return self.stream_tokens(tokens, params, continues=not _is_conversation(prompt), on_prefill=on_prefill)

    def reset_prefix_cache(self) -> None:
        """Forget the text of earlier requests, so that the next prompts are prefilled from their start."""
        self.driver.between_steps(lambda: self.engine.forget())

    def close(self) -> None:
        """Free the models and the cache."""
        self.driver.close()
        self.grammars.close()
        self.particle_drafter = None
        if self._on_gpu:
            from foredraft.ops.cuda.stream import release_memory

            release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def describe(self) -> dict[str, Any]:
        """What was loaded and how much memory it takes. `cache_bytes` counts only pages that have been used."""
        transient_bytes = self.engine.target.cache.transient_bytes
        return self._facts | {"cache_bytes": self.engine.scheduler.pool.touched * self.page_bytes + transient_bytes}

    def start_timeline(self) -> list[Span]:
        """Start recording the engine's work, and return the list to which its spans will be added."""
        return self.engine.timeline.start()

    def encode(
        self,
        prompt: Prompt | Conversation,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> list[int]:
        """The token ids of a text, a list of ids or a conversation, checked to leave room for a reply."""
        if _is_conversation(prompt):
            tokens = self.tokenizer.encode_chat(
                prompt, chat_template, chat_template_kwargs, self.max_context, parse_special=parse_special
            )
        elif chat_template is not None or chat_template_kwargs or parse_special:
            raise ForedraftError(
                "A chat template and parse_special apply only to a conversation; give a list of messages."
            )
        elif isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, self.max_context) if prompt else []
        else:
            tokens = _as_list("A prompt", prompt)
        if not tokens:
            raise ForedraftError("The prompt is empty; give some text or token ids.")
        if len(tokens) >= self.max_context:
            raise TooLongError(
                f"The prompt has {len(tokens)} tokens, and the context holds {self.max_context} with the reply; "
                f"shorten it to at most {self.max_context - 1}."
            )
        tokens = self._check_tokens("a prompt's token id", tokens)
        if not _is_conversation(prompt):
            return tokens
        rendered = chat_prompt(tokens, prompt, chat_template_kwargs or {})
        if self.saves_prefixes:
            template = chat_template, chat_template_kwargs
            rendered.preamble = self.tokenizer.preamble_length(tokens, prompt, *template, parse_special=parse_special)
        return rendered

    def _with_effort(self, template: str | None, variables: Mapping[str, Any] | None, params: Any) -> Any:
        """`make_requests` refuses any `params` of another type."""
        if not ((effort := (variables or {}).get("reasoning_effort")) and isinstance(params, SamplingParams | None)):
            return params
        return with_effort(params or SamplingParams(), effort, self.tokenizer.chat_format(template).efforts)

    def _check_tokens(self, name: str, tokens: Collection[object]) -> list[int]:
        return check_ints(name, tokens, 0, self.model_config.vocab_size - 1)

    def make_requests(
        self,
        prompt: list[int],
        params: object,
        outbox: Outbox | None = None,
        *,
        continues: bool,
        layout: ReplyLayout | None = None,
        reuses_prefix: bool = True,
        scope: bytes | None = b"",
        group: object = None,
        grammar_seconds: float = DEFAULT_SECONDS,
    ) -> list[Request]:
        """Make one request for each of the `params.n` samples of a prompt, without submitting them.

        `continues` says that the output carries on the prompt's own text, as a completion does and a chat reply does
        not. Without an `outbox`, each request gets its own. A `layout` is for a reply that will be parsed. Requests
        with the same `group` count as one client of the scheduler, and by default these samples form a group. Requests
        share cached prefixes, remembered text and compiled grammars only within a `scope`, and with None not at all.
        """
        if not isinstance(params, SamplingParams | None):
            raise ForedraftError(f"params must be a SamplingParams, not {type(params).__name__}.")
        params = with_defaults(params or SamplingParams(), self.model_config.sampling_defaults)
        self._check_tokens("a token id in logit_bias", params.logit_bias or ())
        stop_tokens = set(self._check_tokens("each of stop_token_ids", params.stop_token_ids))
        if not params.ignore_eos:
            stop_tokens |= self._eos_tokens
        seed = secrets.randbits(64) if params.seed is None else params.seed
        max_length = min(
            self.max_context, len(prompt) + (self.max_context if params.max_tokens is None else params.max_tokens)
        )
        if params.max_tokens == 0:
            params = replace(params, speculate=False, smc=None)
        make: Callable[..., Request] = Request
        if smc := self._smc_for(params):
            if self.particle_drafter is None:
                raise ForedraftError(
                    "SMC-SD needs a small model with the target's tokenizer; use method='smc', or drop smc."
                )
            make = partial(SMCRequest, self.particle_drafter)
            params = replace(params, smc=smc)
            max_length = max_length_with_particles(smc, len(prompt), max_length, self.engine.scheduler.pool)
        is_continued, group = isinstance(prompt, ContinuedPrompt), group or object()
        written = layout.written if layout else (prompt.written or "") if isinstance(prompt, ContinuedPrompt) else ""
        grammar = self._grammar(params, layout, written, grammar_seconds, scope)
        thinking_budget = self._thinking_budget(prompt, params, layout, is_continued=continues or is_continued)
        context = prompt if continues or is_continued else ()
        rewrites = None if continues or layout else self.tokenizer.chat_format().rewrites
        return [
            make(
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
                    backend=self.engine.target.backend,
                    thinking_budget=thinking_budget,
                    suppressed=self.model_config.suppress_tokens,
                ),
                text=TextStream(self.tokenizer, context, params.stop, layout, rewrites),
                outbox=Outbox() if outbox is None else outbox,
                reuses_prefix=reuses_prefix,
                scope=scope,
                group=group,
            )
            for index in range(params.n)
        ]

    def grammar_spec(self, params: SamplingParams, layout: ReplyLayout | None, written: str) -> GrammarSpec | None:
        """Describe the grammar of a reply that starts with the text `written`, if it needs one."""
        spec = reply_grammar(layout, params.structured_outputs, self.grammars.special_token)
        return spec and replace(spec, any_spacing=bool(written))

    def _grammar(
        self, params: SamplingParams, layout: ReplyLayout | None, written: str, seconds: float, scope: bytes | None
    ) -> Grammar | None:
        """If what a continued message holds does not start the structure, as prose does not, the structure follows."""
        if (spec := self.grammar_spec(params, layout, written)) is None:
            return None
        grammar = self.grammars.start(spec, seconds, scope)
        return (self.grammars.after_text(grammar, written.lstrip()) if written else None) or grammar

    def _thinking_budget(
        self, prompt: list[int], params: SamplingParams, layout: ReplyLayout | None, *, is_continued: bool
    ) -> ThinkingBudget | None:
        """Without a layout, JSON or a choice starts at the first token, so the reply has no reasoning."""
        tokens, structure = params.thinking_token_budget, params.structured_outputs
        if tokens is None or (structure and not (layout or structure.regex or structure.grammar)):
            return None
        has_calls = bool(layout.callable) if layout else True
        layout = layout or unparsed_layout(self.tokenizer, prompt, self._eos_tokens, is_continued=is_continued)
        return ThinkingBudget.start(tokens, layout, self._speller, self.model_config.vocab_size, has_calls=has_calls)

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.tokenizer)

    def _smc_for(self, params: SamplingParams) -> SMCParams | None:
        """The request's SMC-SD settings, or None if it is decoded exactly, as every greedy request is."""
        smc = self.method.smc(params.smc) if params.speculate else None
        if not (smc and is_greedy(params)):
            return smc
        if not self._told_of_greedy:
            self._told_of_greedy = True
            logging.getLogger("foredraft").warning("A greedy request is decoded exactly, without SMC-SD.")
        return None

    def method_of(self, request: Request) -> str:
        """The name of the method that decodes this request, whose settings may have overridden the runtime's."""
        if isinstance(request, SMCRequest):
            return "smc"
        return "plain" if not request.params.speculate else "chain" if self.method.particles else self.method.name

    def stream_tokens(
        self,
        prompt: list[int],
        params: SamplingParams | None,
        *,
        continues: bool,
        reuses_prefix: bool = True,
        on_prefill: OnPrefill | None = None,
    ) -> Generator[Piece, None, None]:
        """Stream the output for token ids. The request is checked at once, and submitted at the first `next`."""
        outbox = Outbox()
        requests = self.make_requests(prompt, params, outbox, continues=continues, reuses_prefix=reuses_prefix)

        def pieces() -> Generator[Piece, None, None]:
            try:
                self.driver.submit(requests)
                if on_prefill:
                    self._follow_prefill(requests[0], on_prefill)
                yield from self._read(outbox, len(requests))
            finally:
                self.driver.cancel(requests)

        return pieces()

    def _follow_prefill(self, request: Request, on_prefill: OnPrefill) -> None:
        total, read, has_told = len(request.tokens), 0, False
        try:
            while not request.outbox:
                self.driver.step_until(lambda: request.outbox or request.table.num_computed_tokens != read)  # noqa: B023
                if not request.outbox:
                    read, has_told = request.table.num_computed_tokens, True
                    on_prefill(read, total)
        finally:
            if has_told:
                on_prefill(total, total)

    def _complete(self, prompts: list[list[int]], params: Params, *, continues: bool) -> list[Result]:
        each = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ForedraftError(f"There are {len(each)} params for {len(prompts)} prompts; give one, or one each.")
        make = partial(self.make_requests, continues=continues, group=object())
        requests = [request for pair in zip(prompts, each, strict=True) for request in make(*pair)]
        try:
            self.driver.submit(requests)
            return list(map(self._result, requests))
        finally:
            self.driver.cancel(requests)

    def _result(self, request: Request) -> Result:
        self.driver.step_until(lambda: request.done)
        *_, last = self._read(request.outbox, 1)
        assert last.result
        return last.result

    def _read(self, outbox: Outbox, samples: int) -> Generator[Piece, None, None]:
        while samples:
            piece = self.driver.next_piece(outbox)
            samples -= piece.result is not None
            yield piece


def _is_conversation(value: object) -> TypeGuard[Conversation]:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _as_list(name: str, value: Any) -> list[Any]:
    """Convert a list, tuple, array, tensor or iterator to a list. `name` is for the error message."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
        raise ForedraftError(f"{name} cannot be a {type(value).__name__}; give a list.")
    return list(value)
