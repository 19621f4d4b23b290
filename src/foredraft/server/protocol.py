"""The bodies of requests: OpenAI's fields, those that vLLM and llama.cpp add, and ours.

Types are checked here. Ranges are checked by `SamplingParams`, so that the server and the library cannot disagree.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams, SMCParams, StructuredOutputsParams
from foredraft.server.errors import ApiError

MAX_TOOLS = 128

# These settings of other servers would change the output, and are refused unless they have one of the listed values.
# Every other unknown field is ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("allowed_token_ids", "bad_words", "functions", "logits_processors", "lora", "samplers"), ([],)),
    **dict.fromkeys(("chat_template", "prompt_embeds", "structural_tag", "suffix"), ("",)),
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "n_probs", "top_a", "xtc_probability"), (0,)),
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search"), (False,)),
    **dict.fromkeys(("audio", "prompt_logprobs", "truncate_prompt_tokens", "web_search_options"), ()),
    **dict.fromkeys(("reasoning_budget", "thinking_token_budget"), (-1,)),
    **dict.fromkeys(("best_of", "length_penalty", "repeat_penalty", "tfs_z", "typical_p"), (1,)),
    "function_call": ("none",),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "top_n_sigma": (0, -1),
    "verbosity": ("medium",),
}
_INSTEAD = {"functions": "tools", "function_call": "tool_choice", "repeat_penalty": "repetition_penalty"}
_SAME_NAME = {
    *("n", "min_tokens", "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "logit_bias", "stop_token_ids", "ignore_eos", "speculate"),
}

Schema = dict[str, Any]


class _Open(BaseModel):
    """A model that accepts unknown fields, and treats a null as a missing field."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else value


class _Closed(_Open):
    model_config = ConfigDict(extra="forbid")


class StreamOptions(_Open):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(_Open):
    schema_: Schema | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    """The `response_format` field. llama.cpp puts the schema directly in it, and OpenAI in `json_schema`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structure(self) -> dict[str, Any] | None:
        schema = (self.json_schema or self).schema_
        if self.type == "json_schema" and schema is None:
            raise ApiError(400, "response_format needs json_schema.schema; add it.", param="response_format")
        return None if self.type == "text" else {"json_object": True} if schema is None else {"json": schema}


class StructuredOutputs(_Closed):
    json_: Schema | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool = False


class Smc(_Closed):
    particles: int | None = None
    draft_tokens: int | None = None
    threshold: float | None = None
    power: float | None = None
    max_lag: int | None = None
    guard: float | None = None


class Body(_Open):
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
    logit_bias: dict[str, float] | None = None
    stop: list[str] | str = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    seed: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    grammar: str | None = None
    cache_prompt: bool = True
    lookup_memory: bool = True
    return_token_ids: bool = False
    speculate: bool = True
    smc: Smc | Literal[True] | None = None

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
        return StructuredOutputsParams(**forms[0]) if forms else None

    def _params(self, logprobs: int | None, default_tokens: int | None, adds_bos: bool) -> SamplingParams:
        """Build the sampling parameters. `adds_bos` says whether this kind of prompt gets a start token."""
        for name, value in (self.model_extra or {}).items():
            harmless = (adds_bos,) if name == "add_special_tokens" else _UNSUPPORTED.get(name, (value,))
            if value not in harmless and (name, value) != ("best_of", self.n):
                remedy = f"use {_INSTEAD[name]}" if name in _INSTEAD else "leave it out"
                message = f"{name} would change the output, and is not supported; {remedy}."
                raise ApiError(400, message, param=name, code="unsupported_parameter")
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
    prompt: Annotated[str | list[str] | list[StrictInt] | list[list[StrictInt]], Field(examples=["Once upon a time"])]
    logprobs: int | None = None
    echo: bool = False

    def prompts(self) -> list[str] | list[list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    def params(self) -> SamplingParams:
        if self.echo and self.logprobs is not None:
            raise ApiError(400, "A prompt's log-probabilities are not supported; drop echo or logprobs.", param="echo")
        return self._params(self.logprobs, default_tokens=16, adds_bos=True)


class Function(_Open):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(_Open):
    type: Literal["function"]
    function: Function


class CalledFunction(_Open):
    name: str
    arguments: str | Schema = "{}"


class ToolCall(_Open):
    function: CalledFunction


class Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] = ""
    tool_calls: list[ToolCall] = []


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    echo: Literal[False] = False

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true.", param="top_logprobs")
        return self._params(self.top_logprobs if self.logprobs else None, default_tokens=None, adds_bos=False)

    def template_variables(self) -> dict[str, Any]:
        names = {"add_generation_prompt", "continue_final_message", "documents", "reasoning_effort"}
        thinking = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        return thinking | self.model_dump(include=names, exclude_none=True) | self.chat_template_kwargs
