"""How a request samples and when it ends. The field names and meanings are vLLM's."""

import json
import math
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, get_args

from foredraft.errors import ForedraftError

Quantization = Literal["int8", "int4"]
KVCacheDType = Literal["fp16", "int8"]

DEFAULT_MAX_BATCH, LARGEST_MAX_BATCH = 16, 256  # The largest is a GPU's default.
MAX_SAMPLES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BIAS = 100
MAX_DRAFT_TOKENS = 64
MAX_PARTICLES = 64
MAX_ROUND_ROWS = 576
MAX_LAG = 512
DEFAULT_GUARD = 0.8

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}
"""The `thinking_token_budget` that stands for a level of effort which a template lacks. Higher levels have none."""

# The fields that a model's generation config may fill, each with the value that leaves the distribution alone.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that a reply must take. Set exactly one of the first five fields."""

    json: str | Mapping[str, Any] | None = None
    """A JSON schema, as a dict or as text. It is stored as text."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """A context-free grammar in Lark or GBNF syntax."""
    json_object: bool = False
    """If True, the reply may be any JSON object."""
    strict: bool = True
    """If False, the keywords of `json` that cannot be enforced are ignored. If True, such a schema is refused."""

    def __post_init__(self) -> None:
        _check_flag("json_object", self.json_object)
        _check_flag("strict", self.strict)
        forms = (self.json, self.regex, self.choice, self.grammar, self.json_object or None)
        if sum(form is not None for form in forms) != 1:
            raise ForedraftError("structured output takes exactly one of json, regex, choice, grammar and json_object")
        if self.json is not None:
            object.__setattr__(self, "json", check_schema(self.json))
        if self.regex is not None:
            check_text("regex", self.regex)
        if self.choice is not None:
            object.__setattr__(self, "choice", _check_choices(self.choice))
        if self.grammar is not None:
            check_text("grammar", self.grammar)


@dataclass(frozen=True, kw_only=True)
class SMCParams:
    """Asks for SMC-SD, which is approximate: particles are reweighted where exact methods would reject a draft."""

    particles: int = 4
    draft_tokens: int | None = None
    """How many tokens are drafted for each particle in a round. None is the `LLM`'s `draft_tokens`, or else 4
    under a guard and 2 without.
    """
    threshold: float = 0.5
    """Resample when the effective sample size falls below this share of the particles. With 0, it never does."""
    power: float = 1.0
    """Sample in proportion to the whole reply's probability to this power."""
    max_lag: int = 64
    """Once the particles have disagreed for more tokens than this, one of them is drawn to replace all."""
    guard: float | None = None
    """Where the particles' tokens hold less than this share of the target's probability, the target's token is taken.

    None is `DEFAULT_GUARD`. 0 is the paper's method, which is far less accurate with a weak draft model. Only that
    method uses `threshold`, `power` and `max_lag`, so changing one of them is refused unless this is 0.
    """

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        keep("particles", check_int("particles", self.particles, 1, MAX_PARTICLES))
        if self.draft_tokens is not None:
            keep("draft_tokens", check_int("draft_tokens", self.draft_tokens, 1, MAX_DRAFT_TOKENS))
            if self.particles * (self.draft_tokens + 1) > MAX_ROUND_ROWS:
                raise ForedraftError(f"particles * (draft_tokens + 1) may be at most {MAX_ROUND_ROWS}; lower either")
        keep("threshold", check_float("threshold", self.threshold, 0, 1))
        keep("power", check_float("power", self.power, 0.01, 100))
        keep("max_lag", check_int("max_lag", self.max_lag, 0, MAX_LAG))
        if self.guard is not None:
            keep("guard", check_float("guard", self.guard, 0, 1))
        tuned = [name for name in ("threshold", "power", "max_lag") if getattr(self, name) != getattr(SMCParams, name)]
        if tuned and self.guard != 0:
            raise ForedraftError(
                f"{tuned[0]} applies only without a guard, which can cost much accuracy; drop it, or accept that with "
                "guard=0 (--smc-guard 0)"
            )


def fill_smc(smc: SMCParams, draft_tokens: int | None) -> SMCParams:
    """Give a value to each field that was left as None. `draft_tokens` is the `LLM`'s, if it has fixed them."""
    guard = DEFAULT_GUARD if smc.guard is None else smc.guard
    return replace(smc, guard=guard, draft_tokens=smc.draft_tokens or draft_tokens or (4 if guard else 2))


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings of one request, checked when they are made.

    `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` come from the model's generation config when they
    are left as None.
    """

    n: int = 1
    """The number of independent samples of each prompt."""
    max_tokens: int | None = None
    """The most tokens in the reply. With None, it runs until the model stops or the context is full.

    0 only reads the prompt, which is of use with `prompt_logprobs`.
    """
    min_tokens: int = 0
    """Nothing stops the reply before it has this many tokens."""
    thinking_token_budget: int | None = None
    """The most tokens of reasoning. The reasoning is then closed, and the answer follows. None or -1 sets no limit."""
    temperature: float | None = None
    """The logits are divided by this before sampling. 0 is greedy decoding."""
    top_p: float | None = None
    top_k: int | None = None
    """Sample only from this many of the likeliest tokens. 0 or -1 keeps every token."""
    min_p: float | None = None
    presence_penalty: float = 0.0
    """This is subtracted from the logit of each token that the reply already has."""
    frequency_penalty: float = 0.0
    """This is subtracted from a token's logit once for each time that the reply has it."""
    repetition_penalty: float | None = None
    """This scales the logits of tokens in the prompt or the reply; above 1 discourages them."""
    logit_bias: Mapping[int, float] | None = None
    stop: Sequence[str] = ()
    """One string or several. The text ends before the first to appear."""
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = None
    """Report each token's log-probability and this many of the likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for each token of the prompt. The prompt is then read whole, without the prefix cache."""
    structured_outputs: StructuredOutputsParams | None = None
    speculate: bool = True
    """False decodes this request without drafts."""
    smc: SMCParams | None = None
    """Asks for SMC-SD, which needs a small model and sampling. The smc method's default is `SMCParams()`."""

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        keep("n", check_int("n", self.n, 1, MAX_SAMPLES))
        if self.max_tokens is not None:
            keep("max_tokens", check_int("max_tokens", self.max_tokens, 0))
        keep("min_tokens", check_int("min_tokens", self.min_tokens, 0, self.max_tokens))
        if self.thinking_token_budget is not None:
            budget = check_int("thinking_token_budget", self.thinking_token_budget, -1)
            keep("thinking_token_budget", None if budget < 0 else budget)
        if self.temperature is not None:
            keep("temperature", check_float("temperature", self.temperature, 0))
        if self.top_p is not None:
            keep("top_p", check_float("top_p", self.top_p, 0, 1))
            if self.top_p == 0:
                raise ForedraftError("top_p must be above 0; for greedy decoding set temperature to 0")
        if self.top_k is not None:
            keep("top_k", check_int("top_k", self.top_k, -1))
        if self.min_p is not None:
            keep("min_p", check_float("min_p", self.min_p, 0, 1))
        keep("presence_penalty", check_float("presence_penalty", self.presence_penalty, -2, 2))
        keep("frequency_penalty", check_float("frequency_penalty", self.frequency_penalty, -2, 2))
        if self.repetition_penalty is not None:
            keep("repetition_penalty", check_float("repetition_penalty", self.repetition_penalty, 0.01, 100))
        if self.logit_bias is not None:
            keep("logit_bias", _check_biases(self.logit_bias))
        keep("stop", _check_stop_strings(self.stop))
        stop_ids = _check_list("stop_token_ids", self.stop_token_ids)
        keep("stop_token_ids", tuple(check_int("each of stop_token_ids", token_id, 0) for token_id in stop_ids))
        if self.seed is not None:
            keep("seed", check_int("seed", self.seed, None))
        if self.logprobs is not None:
            keep("logprobs", check_int("logprobs", self.logprobs, 0, MAX_LOGPROBS))
        if self.prompt_logprobs is not None:
            keep("prompt_logprobs", check_int("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS))
        _check_flag("ignore_eos", self.ignore_eos)
        _check_flag("speculate", self.speculate)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise _refusal("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
        if not isinstance(self.smc, SMCParams | None):
            raise _refusal("smc", "an SMCParams", self.smc)
        if self.smc and not self.speculate:
            raise ForedraftError("SMC-SD is made of drafts; drop smc, or leave speculate on")
        if self.structured_outputs and self.ignore_eos:
            raise ForedraftError("a structured output ends with the end-of-text token; leave ignore_eos off")


def with_defaults(params: SamplingParams, defaults: Mapping[str, float]) -> SamplingParams:
    """Fill the unset sampling fields from a model's `defaults`, or else with values that have no effect."""
    filled: dict[str, Any] = {
        name: defaults.get(name, neutral) for name, neutral in _NEUTRAL.items() if getattr(params, name) is None
    }
    return replace(params, **filled) if filled else params


def with_effort(params: SamplingParams, effort: object, own_levels: Collection[str]) -> SamplingParams:
    """Enforce a `reasoning_effort` as a budget, unless it is one of the template's `own_levels` or a budget is set."""
    if params.thinking_token_budget is not None or not isinstance(effort, str) or effort in own_levels:
        return params
    return replace(params, thinking_token_budget=EFFORT_BUDGETS.get(effort))


def check_quantize(value: object) -> Quantization | None:
    known: tuple[Quantization, ...] = get_args(Quantization)
    if value is not None and value not in known:
        raise ForedraftError(f"There is no quantisation {value!r}; use {' or '.join(known)}, or leave quantize unset.")
    return next((name for name in known if name == value), None)


def check_kv_cache_dtype(value: object) -> KVCacheDType | None:
    known: tuple[KVCacheDType, ...] = get_args(KVCacheDType)
    if value is not None and value not in known:
        raise ForedraftError(f"There is no kv_cache_dtype {value!r}; use {' or '.join(known)}.")
    return next((name for name in known if name == value), None)


def check_int(name: str, value: object, low: int | None, high: int | None = None) -> int:
    """Return `value` as a plain int, if it is an integer within the bounds, which are inclusive."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if (low is None or low <= number) and (high is None or number <= high):
            return number
    raise _refusal(name, f"an integer{_bounds(low, high)}", value)


def check_ints(name: str, values: Collection[Any], low: int, high: int | None = None) -> list[int]:
    """Apply `check_int` to each value. Plain ints, of which a prompt may have 100,000, are checked all at once."""
    if {*map(type, values)} == {int} and low <= min(values) and (high is None or max(values) <= high):
        return list(values)
    return [check_int(name, value, low, high) for value in values]


def check_text(name: str, value: object) -> str:
    """Return `value`, if it is a string that UTF-8 can hold."""
    if not isinstance(value, str):
        raise _refusal(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ForedraftError(
            f"{name} is not valid Unicode (character {error.start + 1} is the lone surrogate "
            f"{value[error.start]!a}); check the encoding that it was read with"
        ) from None
    return value


def check_float(name: str, value: object, low: float, high: float | None = None) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if math.isfinite(number) and low <= number and (high is None or number <= high):
            return number
    raise _refusal(name, f"a finite number{_bounds(low, high)}", value)


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise _refusal(name, "True or False", value)


def _check_list(name: str, value: object) -> tuple[object, ...]:
    if value is None:
        return ()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise _refusal(name, "a list", value)
    return tuple(value)


def _check_stop_strings(value: object) -> tuple[str, ...]:
    entries = (value,) if isinstance(value, str) else _check_list("stop", value)
    if len(entries) > MAX_STOP_STRINGS:
        raise ForedraftError(f"stop takes at most {MAX_STOP_STRINGS} strings, not {len(entries)}")
    strings = tuple(check_text("a stop string", entry) for entry in entries)
    for string in strings:
        if not 1 <= len(string) <= MAX_STOP_LENGTH:
            raise _refusal("a stop string", f"1 to {MAX_STOP_LENGTH} characters long", string)
    return strings


def _check_biases(value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _refusal("logit_bias", "a dict from token id to bias", value)
    # JSON has only string keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in value]
    return {
        token: float(bias)
        if type(bias) in (float, int) and -MAX_BIAS <= bias <= MAX_BIAS  # There may be tens of thousands.
        else check_float(f"logit_bias[{token}]", bias, -MAX_BIAS, MAX_BIAS)
        for token, bias in zip(check_ints("a token id in logit_bias", keys, 0), value.values(), strict=True)
    }


def _check_choices(value: object) -> tuple[str, ...]:
    choices = tuple(check_text("each choice", entry) for entry in _check_list("choice", value))
    if not choices:
        raise _refusal("choice", "a list of at least one string", value)
    return choices


def check_schema(value: object) -> str:
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        if not isinstance(schema, Mapping):
            raise _refusal("the JSON schema", "an object", schema)
        return check_text("the JSON schema", json.dumps(dict(schema), allow_nan=False, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ForedraftError(f"the JSON schema is not valid JSON ({error}); correct it") from None


def _bounds(low: float | None, high: float | None) -> str:
    if low is None:
        return "" if high is None else f" of at most {high}"
    return f" of at least {low}" if high is None else f" from {low} to {high}"


def _refusal(name: str, wanted: str, value: object) -> ForedraftError:
    shown = reprlib.repr(value).replace("\n", " ")
    return ForedraftError(f"{name} must be {wanted}, not {shown}")
