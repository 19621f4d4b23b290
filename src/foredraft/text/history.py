"""Renders any history under any chat template: nothing is refused or dropped, and the model gets an open turn."""

import functools
import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from foredraft.errors import ForedraftError
from foredraft.text.chat_format import ChatFormat
from foredraft.text.chat_template import REASONING_KEYS, render_template
from foredraft.text.messages import Message, plain_data
from foredraft.text.probes import NEEDLE, REMARK, RESULT, TOOLS, USER, numbered
from foredraft.text.repairs import ENDINGS, REPAIRS, History, finished
from foredraft.text.tool_definitions import renderable, with_tools_as_text

_MAX_ARGUMENT_DEPTH = 64  # Templates write arguments by recursion.


def normalized(message: Message, chat_format: ChatFormat) -> Message:
    """Return a message as plain data in one form, whichever of the usual ones the client has used.

    It has `tool_calls` only if it calls, each call has parsed `arguments`, and reasoning is in `reasoning_content`.
    """
    fields = {key: value for key, value in plain_data(message).items() if value is not None}
    calls, given = fields.pop("tool_calls", None), [fields.pop(key, None) for key in REASONING_KEYS]
    if fields["role"] != "assistant":
        return fields
    if texts := [text for text in given if isinstance(text, str)]:
        fields["reasoning_content"] = next(filter(None, texts), "")
    if (shown := re.match(r"(?s)\s*<think>(.*?)</think>\s*", fields["content"])) and chat_format.rewrites:
        fields |= {"reasoning_content": shown[1].strip(), "content": fields["content"][shown.end() :]}
    return fields | {"tool_calls": list(map(_normalized_call, calls))} if calls else fields


def render_history(history: History, variables: Mapping[str, Any], chat_format: ChatFormat) -> str:
    """Return the prompt for normalized messages. This can raise any exception that a template can."""
    tools, variables = variables.get("tools"), chat_format.with_effort(variables)
    opens_turn = variables.get("add_generation_prompt", not variables.get("continue_final_message"))
    if tools and not chat_format.renders_tools:
        history = with_tools_as_text(history, tools, chat_format)
    history = _repaired(history, chat_format, bool(tools), opens_turn=opens_turn)
    try:
        prompt = render_template(chat_format.template, history, variables)
    except Exception:
        if not tools or (fitted := [renderable(tool, chat_format) for tool in tools]) == tools:
            raise
        prompt = render_template(chat_format.template, history, variables | {"tools": fitted})
    prompt = finished(prompt, chat_format)
    return (
        _reopened(prompt, chat_format)
        if opens_turn and _last_role(history) == "tool" and _closes_turn(chat_format)
        else prompt
    )


def _repaired(
    history: History, chat_format: ChatFormat, with_tools: bool, first: int = 0, *, opens_turn: bool = True
) -> History:
    """Apply the repairs from number `first` on. One that would change nothing is not probed."""
    for index, repair in enumerate(REPAIRS[first:], first):
        if opens_turn or repair.rewrite not in ENDINGS:
            rewritten = repair.rewrite(history, chat_format)
            history = rewritten if rewritten != history and _is_needed(index, chat_format, with_tools) else history
    return history


@functools.lru_cache(maxsize=1024)
def _is_needed(index: int, chat_format: ChatFormat, with_tools: bool) -> bool:
    """Whether the template loses less of the repair's probe with it than without it, given the later repairs."""
    repair, probes = REPAIRS[index], chat_format.probes
    is_listed = with_tools and not chat_format.renders_tools
    (probe, tools), needles = numbered([repair.probe, TOOLS if with_tools and not is_listed else None])

    def losses(history: History) -> float:
        history = _repaired(history, chat_format, with_tools, index + 1)
        if not (prompt := finished(probes.render(*history, tools=tools), chat_format)):
            return math.inf
        is_closed = _last_role(history) in ("assistant", "system") and not probes.is_open(prompt)
        return is_closed + sum(needle not in prompt for needle in needles)

    before, after = losses(probe), losses(repair.rewrite(probe, chat_format))
    if after != before:
        return after < before
    is_taught = repair.is_taught and is_listed and not chat_format.shown_format
    return is_taught or repair.misleads(chat_format, repair.probe)


@functools.lru_cache(maxsize=16)
def _closes_turn(chat_format: ChatFormat) -> bool:
    """Whether a remark beside a call ends the model's turn, and none is opened after the result, as in Gemma 4's."""
    probes = chat_format.probes
    end = probes.render(*_repaired([USER, REMARK, RESULT], chat_format, False)).rpartition(NEEDLE)[2]
    return bool(probes.turn_closer) and end.startswith(probes.turn_closer) and probes.turn_opener not in end


def _last_role(history: History) -> str:
    last = history[-1]
    return "tool" if "tool_responses" in last else str(last["role"])


def _reopened(prompt: str, chat_format: ChatFormat) -> str:
    opener = chat_format.probes.turn_opener
    start, closer, end = prompt.rpartition(chat_format.probes.turn_closer)
    return prompt if not closer or opener in end else start + closer + opener + end


def _normalized_call(call: object) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function, **rest}:
            pass
        case {"name": str(name), **rest}:
            function = {"name": name, "arguments": rest.pop("arguments", {})}
        case _:
            raise ForedraftError("give each of tool_calls as {'function': {'name': ..., 'arguments': ...}}")
    arguments = function.get("arguments", {})
    function = {**function, "arguments": _parsed(arguments) if isinstance(arguments, str) else arguments}
    others = {str(key): value for key, value in rest.items() if value is not None}
    return others | {"type": "function", "function": function}


def _parsed(arguments: str) -> object:
    """OpenAI's protocol gives arguments as JSON text. What cannot be parsed, or not without loss, stays that text."""
    try:
        value = json.loads(arguments.strip() or "{}", parse_float=_exact, object_pairs_hook=_distinct)
        json.dumps(value, ensure_ascii=False).encode()  # An escape may stand for half of a character.
    except (ValueError, ArithmeticError, RecursionError):
        return arguments
    return value if _is_within(value, _MAX_ARGUMENT_DEPTH) else arguments


def _exact(number: str) -> float | str:
    """A number that a float cannot hold keeps its digits, as a string."""
    return float(number) if Decimal(repr(float(number))) == Decimal(number) else number


def _distinct(members: list[tuple[str, object]]) -> dict[str, object]:
    if len(result := dict(members)) < len(members):
        raise ValueError("a key is repeated")
    return result


def _is_within(value: object, depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth >= 0 and all(_is_within(each, depth - 1) for each in inner)
