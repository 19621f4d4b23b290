"""The bodies of completion and chat requests: OpenAI's fields, those that vLLM and llama.cpp add, and ours.

Types are checked here. Ranges are checked by `SamplingParams`, so that the server and the library cannot disagree.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, model_validator

from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams, SMCParams, StructuredOutputsParams
from foredraft.server.errors import ApiError
from foredraft.server.protocols.content import joined_text
from foredraft.server.protocols.fields import MAX_NAME_LENGTH, Closed, Items, Json, Open, unsupported
from foredraft.server.protocols.reasoning import reasoning_fields, reasoning_switch

# These settings of other servers would change the output, and are refused unless they have one of the listed values.
# Every other unknown field is ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("allowed_token_ids", "bad_words", "functions", "logits_processors", "lora", "samplers"), ([],)),
    **dict.fromkeys(("chat_template", "prompt_embeds", "structural_tag", "suffix"), ("",)),
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "n_probs", "top_a", "xtc_probability"), (0,)),
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search"), (False,)),
    **dict.fromkeys(("audio", "truncate_prompt_tokens", "web_search_options"), ()),
    **dict.fromkeys(("best_of", "length_penalty", "tfs_z", "typical_p"), (1,)),
    "function_call": ("none",),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "top_n_sigma": (0, -1),
    "verbosity": ("medium",),
}
_INSTEAD = {"functions": "tools", "function_call": "tool_choice"}
# What other servers and protocols call our settings. Our own name wins if both are given.
_SYNONYMS = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "num_predict"), "max_tokens"),
    **dict.fromkeys(("reasoning_budget", "thinking_budget", "thinking_budget_tokens"), "thinking_token_budget"),
    "min_new_tokens": "min_tokens",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
}
_SAME_NAME = {
    *("n", "min_tokens", "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "logit_bias", "stop_token_ids", "ignore_eos", "speculate", "prompt_logprobs"),
    "thinking_token_budget",
}

Schema = dict[str, Any]


class StreamOptions(Open):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Open):
    schema_: Schema | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(JsonSchema):
    """The `response_format` field. llama.cpp puts the schema directly in it, and OpenAI in `json_schema`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structure(self) -> dict[str, Any] | None:
        schema, strict = (holder := self.json_schema or self).schema_, holder.strict
        if self.type == "json_schema" and schema is None:
            raise ApiError(400, "response_format needs json_schema.schema; add it.", param="response_format")
        return (
            None
            if self.type == "text"
            else {"json_object": True}
            if schema is None
            else {"json": schema, "strict": strict}
        )


class StructuredOutputs(Closed):
    json_: Schema | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    json_object: bool = False


class Smc(Closed):
    particles: int | None = None
    draft_tokens: int | None = None
    threshold: float | None = None
    power: float | None = None
    max_lag: int | None = None
    guard: float | None = None


class Body(Open):
    """The fields that completion and chat requests share."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True)] | None = None
    stop: Items[str] | str = []
    stop_token_ids: Items[int] = []
    ignore_eos: bool = False
    seed: int | None = None
    prompt_logprobs: int | None = None
    thinking_token_budget: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    grammar: str | None = None
    user: str | int = ""
    safety_identifier: str | int = ""
    cache_salt: str | int = ""
    cache_prompt: bool = True
    lookup_memory: bool = True
    return_token_ids: bool = False
    speculate: bool = True
    smc: Smc | Literal[True] | None = None

    @classmethod
    def _renamed(cls, fields: Json) -> Json:
        ours = {name: value for name, value in fields.items() if name not in _SYNONYMS}
        return {_SYNONYMS[name]: value for name, value in fields.items() if name in _SYNONYMS} | ours

    def structure(self) -> StructuredOutputsParams | None:
        """Return the structured output, in whichever of the equivalent fields it was asked for."""
        short = [
            *(("json", self.guided_json), ("json", self.json_schema), ("regex", self.guided_regex)),
            *(("choice", self.guided_choice), ("grammar", self.guided_grammar), ("grammar", self.grammar or None)),
        ]
        forms: list[dict[str, Any]] = [{form: value} for form, value in short if value is not None]
        if self.response_format and (form := self.response_format.structure()):
            forms.append(form)
        if self.structured_outputs:
            forms.append(self.structured_outputs.model_dump(by_alias=True))
        if len(forms) > 1:
            raise ForedraftError("The request asks for a structured output in more than one way; keep one.")
        return StructuredOutputsParams(strict=forms[0].pop("strict", False), **forms[0]) if forms else None

    def _params(self, logprobs: int | None, default_tokens: int | None, adds_bos: bool) -> SamplingParams:
        """Build the sampling parameters. `adds_bos` says whether this kind of prompt gets a start token."""
        for name, value in (self.model_extra or {}).items():
            harmless = (adds_bos,) if name == "add_special_tokens" else _UNSUPPORTED.get(name, (value,))
            if value not in harmless and (name, value) != ("best_of", self.n):
                raise unsupported(name, f"use {_INSTEAD[name]}" if name in _INSTEAD else "leave it out")
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict, default_tokens)
        max_tokens = next((limit for limit in limits if limit is not None), None)
        smc = Smc() if self.smc is True else self.smc
        return SamplingParams(
            **self.model_dump(include=_SAME_NAME),
            max_tokens=None if max_tokens == -1 else max_tokens,
            stop=self.stop or (),
            seed=None if self.seed == -1 else self.seed,
            logprobs=logprobs,
            structured_outputs=self.structure(),
            smc=SMCParams(**smc.model_dump(exclude_none=True)) if smc else None,
        )


class CompletionBody(Body):
    prompt: Annotated[
        str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]], Field(examples=["Once upon a time"])
    ]
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""

    def prompts(self) -> list[str] | list[list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    def params(self) -> SamplingParams:
        if self.echo and self.suffix:
            raise ApiError(400, "A prompt with a suffix cannot be echoed; drop echo.", param="echo")
        params = self._params(self.logprobs, default_tokens=16, adds_bos=True)
        if self.echo and params.logprobs is not None:
            return replace(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))
        return params


class Function(Open):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=MAX_NAME_LENGTH)]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(Open):
    type: Literal["function"]
    function: Function


class ToolSubset(Open):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool]


class AllowedTools(Open):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class CalledFunction(Open):
    name: str
    arguments: str | Schema = "{}"


class ToolCall(Open):
    function: CalledFunction


class Message(Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[dict[str, Any]] = ""
    tool_calls: Items[ToolCall] = []


class ChatBody(Body):
    messages: Annotated[Items[Message], Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required", "any"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Items[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    echo: Literal[False] = False

    @classmethod
    def _renamed(cls, fields: Json) -> Json:
        return reasoning_fields(fields) | super()._renamed(fields)

    @model_validator(mode="after")
    def _as_text(self) -> Self:
        """A question about an image is refused. An agent's image is not, nor one that a history would bring again."""
        for message in self.messages:
            is_asked = message is self.messages[-1] and message.role == "user" and not self.tools
            message.content = joined_text(message.content, "messages", refuses_attachments=is_asked)
        return self

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true.", param="top_logprobs")
        return self._params(self.top_logprobs if self.logprobs else None, default_tokens=None, adds_bos=False)

    def template_variables(self) -> dict[str, Any]:
        names = {"add_generation_prompt", "continue_final_message", "documents", "reasoning_effort"}
        switch = reasoning_switch(self.model_extra or {}, self.reasoning_effort)
        variables = {} if switch is None else {"enable_thinking": switch}
        return variables | self.model_dump(include=names, exclude_none=True) | self.chat_template_kwargs
