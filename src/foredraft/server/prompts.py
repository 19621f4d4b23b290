"""Turns the bodies of requests into tokens, and tokens back into text. This is slow, so workers call it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from foredraft.params import SamplingParams, check_int, with_effort
from foredraft.runtime.core import Runtime
from foredraft.server.chat import conversation, reply_layout
from foredraft.server.errors import ApiError, too_long
from foredraft.server.protocols.bodies import ChatBody, CompletionBody, Message
from foredraft.server.protocols.fields import Json
from foredraft.server.protocols.tokens import TokenizeBody
from foredraft.server.settings import MAX_PROMPT_LOGPROBS, ServerSettings
from foredraft.server.truncation import newest_turns
from foredraft.text.infill import encode_infill
from foredraft.text.messages import ContinuedPrompt, RenderedPrompt, chat_prompt
from foredraft.text.reply_formats import ReplyLayout, Thinking
from foredraft.text.tokenizer import TooLongError

_TAG_TOKENS = 16  # A reasoning tag at the end of a prompt lies within this many tokens.
_COUNTED_CONTEXTS = 2  # Tokens are counted up to this many times the context, so a client can see how much to cut.
_REPLY_SHARE = 4  # A truncated prompt leaves the reply one of this many parts of the context, unless it asks for less.


@dataclass(frozen=True, kw_only=True)
class Prompts:
    """What one HTTP request asks of the engine."""

    tokens: list[list[int]]
    echoes: list[str]
    """The text that goes before the replies to each prompt."""
    params: SamplingParams
    layout: ReplyLayout | None = None


class Encoder:
    def __init__(self, runtime: Runtime, settings: ServerSettings) -> None:
        self._runtime, self._tokenizer, self._settings = runtime, runtime.tokenizer, settings
        self._chat_format = runtime.tokenizer.chat_format(settings.chat_template, settings.tool_format)
        self._options: Json = {"parse_special": settings.parse_special, "tool_format": settings.tool_format}
        self._most_counted = _COUNTED_CONTEXTS * runtime.max_context

    def encode(self, body: ChatBody | CompletionBody, params: SamplingParams) -> Prompts:
        with self._counting():
            prompts = self._chat(body, params) if isinstance(body, ChatBody) else self._completion(body, params)
        if params.prompt_logprobs is not None:
            count = params.n * (1 + params.prompt_logprobs) * sum(map(len, prompts.tokens))
            if count > MAX_PROMPT_LOGPROBS:
                message = f"A request may have {MAX_PROMPT_LOGPROBS} prompt log-probabilities, not {count}; split it."
                raise ApiError(400, message, param="prompt_logprobs")
        return prompts

    def count(self, body: ChatBody) -> list[int]:
        """Return the tokens of a conversation, which need not fit the context."""
        with self._counting():
            return self._conversation(body, self._most_counted)

    def tokenize(self, body: TokenizeBody) -> Json:
        if isinstance(source := body.source(), ChatBody):
            tokens = self.count(source)
        else:
            encode = self._tokenizer.encode if source and body.adds_start else self._tokenizer.encode_reply
            with self._counting():
                tokens = encode(source, self._most_counted)
        names = {"token_strs": list(map(self._tokenizer.token_name, tokens))} if body.return_token_strs else {}
        return {"count": len(tokens), "max_model_len": self._runtime.max_context, "tokens": tokens} | names

    def detokenize(self, tokens: list[int]) -> Json:
        if len(tokens) > self._most_counted:
            raise ApiError(400, f"tokens may have {self._most_counted} items; send fewer.", param="tokens")
        for extreme in (min(tokens, default=0), max(tokens, default=0)):
            check_int("each of tokens", extreme, 0, self._runtime.model_config.vocab_size - 1)
        return dict.fromkeys(("prompt", "content"), self._tokenizer.decode(tokens))

    @contextmanager
    def _counting(self) -> Iterator[None]:
        """The tokenizer gives up on a text that has far too many tokens."""
        try:
            yield
        except TooLongError:
            raise too_long(self._most_counted, self._runtime.max_context, counted_all=False) from None

    def _checked(self, prompt: list[int]) -> list[int]:
        """Check that a prompt fits the context and the model."""
        if len(prompt) >= self._runtime.max_context:
            raise too_long(len(prompt), self._runtime.max_context)
        return self._runtime.encode(prompt)

    def _chat(self, body: ChatBody, params: SamplingParams) -> Prompts:
        body, prompt = self._truncated(body, params.max_tokens) if body.truncation == "auto" else (body, None)
        prompt = prompt or self._conversation(body, self._most_counted)
        self._checked(prompt)
        if self._runtime.saves_prefixes:
            (messages, variables), template = self._inputs(body), self._settings.chat_template
            prompt.preamble = self._tokenizer.preamble_length(prompt, messages, template, variables, **self._options)
        effort = (self._settings.chat_template_kwargs | body.template_variables()).get("reasoning_effort")
        params = with_effort(params, effort, self._chat_format.efforts)
        if isinstance(prompt, ContinuedPrompt):
            thinking, written = self._chat_format.continued(self._tokenizer.decode(prompt), prompt.written)
        else:
            thinking, written = self._thinking(prompt), ""
        structured = params.structured_outputs is not None
        layout = reply_layout(body, self._chat_format, thinking, written, structured=structured)
        return Prompts(tokens=[prompt], echoes=[""], params=params, layout=layout)

    def _truncated(self, body: ChatBody, max_tokens: int | None) -> tuple[ChatBody, RenderedPrompt | None]:
        """Return the request with the turns that fit, and its tokens if the search has already found them."""
        context, prompts = self._runtime.max_context, dict[int, RenderedPrompt]()  # The key counts the messages.
        room = context - max(1, min(max_tokens or context, context // _REPLY_SHARE))

        def fits(messages: list[Message]) -> bool:
            try:
                prompts[len(messages)] = self._conversation(body.model_copy(update={"messages": messages}), room)
            except TooLongError:
                return False
            return len(prompts[len(messages)]) <= room

        kept = newest_turns(body.messages, fits, stride=context // 2)
        return body.model_copy(update={"messages": kept}), prompts.get(len(kept))

    def _inputs(self, body: ChatBody) -> tuple[list[Json], Json]:
        messages, variables = conversation(body, self._chat_format)
        return messages, self._settings.chat_template_kwargs | variables

    def _conversation(self, body: ChatBody, limit: int) -> RenderedPrompt:
        messages, variables = self._inputs(body)
        tokens = self._tokenizer.encode_chat(messages, self._settings.chat_template, variables, limit, **self._options)
        is_default = not variables.keys() & {"enable_thinking", "add_generation_prompt", "continue_final_message"}
        if body.messages[-1].role == "tool" and is_default and self._thinking(tokens) == "may":
            tokens += self._tokenizer.encode_fragment(self._chat_format.after_tool_result())
        return chat_prompt(tokens, messages, variables)

    def _thinking(self, prompt: list[int]) -> Thinking:
        return self._chat_format.thinking(self._tokenizer.decode(prompt[-_TAG_TOKENS:]))

    def _completion(self, body: CompletionBody, params: SamplingParams) -> Prompts:
        tokens, echoes, ends = [], [], list[int]()
        for given in body.prompts():
            if body.suffix:
                prefix = given if isinstance(given, str) else self._tokenizer.decode(self._checked(given))
                prompt, ends = encode_infill(self._tokenizer, prefix, body.suffix, self._most_counted)
            elif isinstance(given, str):
                prompt = self._tokenizer.encode(given, self._most_counted) if given else []
            else:
                prompt = given
            tokens.append(self._checked(prompt))
            echoes.append(
                "" if not body.echo else given if isinstance(given, str) else self._tokenizer.decode(tokens[-1])
            )
        params = replace(params, stop_token_ids=(*params.stop_token_ids, *ends)) if ends else params
        return Prompts(tokens=tokens, echoes=echoes, params=params)
