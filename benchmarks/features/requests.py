"""The features that a request can ask for, each with a small and a large input."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

from benchmarks.features.cases import Setup

Json = dict[str, Any]

CHATS = ("chat", "responses", "anthropic", "ollama")
RESIDENT = ("python", "completions", *CHATS)
EVERYWHERE = (*RESIDENT, "command")
OPENAI = ("python", "completions", "chat", "command")

_TYPES = (
    {"type": "string"},
    {"type": "integer", "minimum": 0, "maximum": 5000},
    {"enum": ["red", "green", "blue"]},
    {"type": "array", "items": {"type": "number"}, "maxItems": 3},
)


class Ask(NamedTuple):
    """A request, apart from the interface that carries it."""

    feature: str
    size: str
    interfaces: Sequence[str]
    fields: Callable[[], Json] = dict
    """The fields of `SamplingParams` as JSON. They are made for each request, so that they can differ."""
    messages: Sequence[Json] = ()
    tools: Sequence[Json] = ()


def schema(properties: int, prefix: str = "field") -> Json:
    fields = {f"{prefix}_{index}": _TYPES[index % len(_TYPES)] for index in range(properties)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def asks(setup: Setup) -> list[Ask]:
    scaled, serials = setup.scaled, count()

    def history(turns: int, words: int) -> list[Json]:
        roles = ("user", "assistant")
        return [{"role": roles[turn % 2], "content": setup.text(words, turn * words)} for turn in range(turns)]

    short, page, long = history(1, 12), history(1, scaled(400)), history(2 * scaled(50) + 1, 15)

    def ask(feature: str, size: str, interfaces: Sequence[str], messages: list[Json] = short, **fields: Any) -> Ask:
        return Ask(feature, size, interfaces, fields.copy, messages)

    def structured(feature: str, size: str, **form: Any) -> Ask:
        return ask(feature, size, EVERYWHERE, structured_outputs=form)

    def new_schema(size: str, properties: int) -> Ask:
        def fields() -> Json:
            return {"structured_outputs": {"json": schema(properties, f"field{next(serials)}")}}

        return Ask("new schema", size, ("python", "chat"), fields, short)

    def tools(size: str, number: int) -> Ask:
        functions = [{"name": f"tool_{index}", "parameters": schema(1, f"key{index}")} for index in range(number)]
        return Ask("tools", size, CHATS, messages=short, tools=functions)

    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3}
    sentences = [f"{setup.text(20, 7 * index)} {index}" for index in range(scaled(500))]
    return [
        ask("no feature", "short prompt", RESIDENT),
        ask("no feature", "long history", RESIDENT, long),
        structured("JSON schema", "4 properties", json=schema(4)),
        structured("JSON schema", "500 properties", json=schema(scaled(500))),
        new_schema("4 properties", 4),
        new_schema("500 properties", scaled(500)),
        structured("grammar", "regex", regex=r"([A-Za-z]{1,12}[ ,]){40}"),
        structured("grammar", "500 choices", choice=sentences),
        tools("1 tool", 1),
        tools("100 tools", scaled(100)),
        ask("penalties", "short prompt", EVERYWHERE, **penalties),
        ask("penalties", "long history", RESIDENT, long, **penalties),
        ask("logit bias", "1 token", OPENAI, logit_bias={100: -1}),
        ask("logit bias", "10000 tokens", OPENAI, logit_bias=dict.fromkeys(range(100, 100 + scaled(10_000)), -1)),
        ask("stop strings", "1 string", EVERYWHERE, stop=["\nUser:"]),
        ask("stop strings", "64 strings", EVERYWHERE, stop=[f" {each}" for each in sentences[:64]]),
        ask("log-probabilities", "top 0", OPENAI, logprobs=0),
        ask("log-probabilities", "top 20", OPENAI, logprobs=20),
        ask("prompt log-probabilities", "short prompt", OPENAI, prompt_logprobs=1),
        ask("prompt log-probabilities", "400 words", ("python", "chat"), page, prompt_logprobs=5),
        ask("sampling", "temperature", ("python", "chat"), temperature=0.8),
        ask("sampling", "top-p", EVERYWHERE, temperature=1.0, top_p=0.95),
        ask("sampling", "min-p", ("python", "chat"), temperature=0.8, min_p=0.05),
        ask("sampling", "all filters", EVERYWHERE, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),
        ask("several samples", "2 samples", OPENAI, n=2, temperature=0.8),
        ask("several samples", "16 samples", OPENAI, n=16, temperature=0.8),
        ask("several samples", "16 of a long history", ("python",), long, n=16, temperature=0.8),
    ]
