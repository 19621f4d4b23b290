"""How each family of models writes tool calls and reasoning.

The grammar that constrains a reply and the parser that reads it both work from these entries, so they cannot disagree.
The patterns here mean the same to Python and to llguidance.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from foredraft.text.call_syntax import GAP, GEMMA_QUOTE, XML_TAGS, Syntax, write_calls

SPACE = r"[ \t]{0,2}(?:\r?\n[ \t]{0,40})?"
"""The white space that JSON may have between two of its parts. It is bounded, or a small model could write no more."""
CALL_ID = "[A-Za-z0-9_-]{0,64}"

Thinking = Literal["never", "may", "begun"]
"""Whether a reply has reasoning: the prompt has turned it off, it may open with a tag, or the prompt has opened it."""


class Tags(NamedTuple):
    """The markers around a part of a reply."""

    opener: str
    closer: str


GEMMA_TAGS, HARMONY_TAGS = Tags("<|channel>thought", "<channel|>"), Tags("<|channel|>analysis<|message|>", "<|end|>")
GLIMMER_TAGS = Tags(" to=self<|message|>", "<|eom|>")
REASONING_TAGS = (Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]"), GEMMA_TAGS)
AS_THINK_TAGS = {
    GEMMA_TAGS: {"<|channel>thought": "<think>", "<channel|>": "</think>\n\n"},
    HARMONY_TAGS: {
        "<|channel|>analysis<|message|>": "<think>\n",
        "<|end|><|start|>assistant<|channel|>final<|message|>": "\n</think>\n\n",
        "<|channel|>final<|message|>": "",
    },
    GLIMMER_TAGS: {
        " to=self<|message|>": "<think>\n",
        "<|eom|><|start|>assistant to=user<|message|>": "\n</think>\n\n",
        "<|eom|><|start|>assistant<|message|>": "\n</think>\n\n",
        " to=user<|message|>": "",
    },
}
"""For a reply that is not parsed, what is shown in place of markers that mix special tokens with ordinary words."""
NEXT_MESSAGE = "<|start|>assistant"
_HEADER_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


def any_of(texts: Iterable[str]) -> str:
    """Return a pattern that matches any one of the texts."""
    return "(?:" + "|".join(map(re.escape, texts)) + ")"


def _key(pattern: str) -> str:
    return f'"{pattern}" ?: ?'


# A call's own members are at most two levels deep. More room would only let a weak model waste a forced call's tokens.
_BREAK = r" {0,2}(?:\r?\n(?: {0,16}|\t{1,2}))?"
_LEAD = f"(?:{GAP}|{_BREAK})"
_COMMA = f" ?,{_BREAK}"
_EXTRA = f'(?:{_key("type")}"function"|{_key("id")}"{CALL_ID}")'  # Models add these members, which say nothing.
_EXTRAS_BEFORE, _EXTRAS_AFTER = f"(?:{_EXTRA}{_COMMA}){{0,2}}", f"(?:{_COMMA}{_EXTRA}){{0,2}}"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Unless another field says otherwise, a call is a JSON object that holds the function's name and its arguments."""

    signature: str
    """A pattern that is found in the chat templates of this format, and in those of no later entry."""
    opener: str = ""
    """The marker that starts a call. A format without one can call only once, at the start of a reply."""
    closer: str = ""
    syntax: Syntax = "json"
    """How the text between the two is written."""
    channels: Tags | None = None
    """If reasoning, the answer and a call are each a message with a header, the markers around one of reasoning."""
    listed: bool = False
    """True if all the calls share one opener, and form a JSON list."""
    name_end: str = ""
    """If set, a call is the bare name, optionally `id_start` and an id, this marker, and the arguments."""
    id_start: str = ""
    arguments_key: str = "arguments"
    """The key under which the family writes the arguments. Replies may use either of the two that exist."""
    optional_token: str = ""
    """A special token that the model may write before a call."""
    writes_ids: bool = False
    """True if the family gives each call an id among the members of its JSON object."""

    @property
    def markers(self) -> list[str]:
        own = (*_HEADER_MARKERS, self.channels.closer) if self.channels else (GEMMA_QUOTE,) * (self.syntax == "gemma")
        return [marker for marker in (self.opener, self.closer, self.id_start, self.name_end, *own) if marker]

    def call_signs(self, names: Sequence[str]) -> dict[str, str]:
        """For each marker that can start a call, return the pattern of what follows it when it does.

        Some patterns take in a call that begins wrongly, which the grammar then corrects. Qwen may leave out its
        opener, so the element of a known function starts a call too.
        """
        if not self.opener:
            return {}
        known = any_of(names) if names else "[A-Za-z0-9_.-]{1,64}"
        if tags := XML_TAGS.get(self.syntax):
            sign = GAP + any_of([tags.function, "{"])
            return {self.opener: sign, tags.function: known + re.escape(tags.name_end)}
        if self.syntax != "json":
            return {self.opener: f"{GAP}call:" if self.syntax == "gemma" else rf"{GAP}\[|{known}\("}
        if self.name_end:
            return {self.opener: rf"[A-Za-z0-9_]| ?{known}\["}
        return {self.opener: rf"{GAP}[\[{{]" if self.listed else rf"{_LEAD}\{{{_BREAK}[\x22']"}

    def head(self, name: str | None, *, extras: bool = True) -> str:
        """Return the pattern of a call up to its arguments. `name` is a pattern, or None if it follows them.

        `extras` allows a `type` and an `id` among the members of the call.
        """
        if self.name_end:
            return f"{name}(?:{re.escape(self.id_start)}{CALL_ID})?{re.escape(self.name_end)}"
        before, after = (_EXTRAS_BEFORE, _EXTRAS_AFTER) if extras else ("", "")
        named = f'{_key("name")}"{name}"{after}{_COMMA}' if name else ""
        return rf"{_LEAD}\{{{_BREAK}{before}{named}{_key('(?:arguments|parameters)')}{_BREAK}"

    def tail(self, name: str | None = None, *, extras: bool = True) -> str:
        """Return the pattern of a call after its arguments, with the pattern `name` if `head` had none."""
        if self.name_end:
            return ""
        after = _EXTRAS_AFTER if extras else ""
        named = f'{after}{_COMMA}{_key("name")}"{name}"' if name else ""
        return rf"{named}{after}{_BREAK}\}}"

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        """Write calls, each given as a function's name and its arguments, as the model would."""
        if self.syntax != "json":
            blocks = [self.opener + body + self.closer for body in write_calls(self.syntax, calls)]
            if self.channels:
                messages = (f" to={name}<|message|>{block}" for (name, _), block in zip(calls, blocks, strict=True))
                return (self.channels.closer + NEXT_MESSAGE).join(messages)
            return ("\n" if self.syntax == "xml" else "").join(blocks)
        if self.channels:
            header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
            return "".join(header.format(name) + _json(arguments) for name, arguments in calls[:1])
        if self.name_end:
            return "".join(f"{self.opener}{name}{self.name_end}{_json(arguments)}" for name, arguments in calls)
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        if self.listed:
            return self.opener + _json(objects)
        return "\n".join("\n".join(filter(None, (self.opener, _json(each), self.closer))) for each in objects)


TOOL_FORMATS = {
    "harmony": ToolFormat(signature=r"<\|channel\|>analysis", channels=HARMONY_TAGS),
    "muse-glimmer": ToolFormat(
        signature="<atem:invoke ",
        opener="<atem:function_calls>",
        closer="</atem:function_calls>",
        syntax="atem",
        channels=GLIMMER_TAGS,
    ),
    "gemma4": ToolFormat(signature=r"<\|tool_call>", opener="<|tool_call>", closer="<tool_call|>", syntax="gemma"),
    "qwen-xml": ToolFormat(
        signature="(?s)<function=.{0,200}<parameter=", opener="<tool_call>", closer="</tool_call>", syntax="xml"
    ),
    "lfm": ToolFormat(
        signature=r"<\|tool_call_start\|>|List of tools: ",
        opener="<|tool_call_start|>",
        closer="<|tool_call_end|>",
        syntax="python",
    ),
    "mistral": ToolFormat(signature=r"\[ARGS\]", opener="[TOOL_CALLS]", id_start="[CALL_ID]", name_end="[ARGS]"),
    "mistral-json": ToolFormat(signature=r"\[TOOL_CALLS\]", opener="[TOOL_CALLS]", listed=True, writes_ids=True),
    "granite": ToolFormat(signature=r"<\|tool_call\|>", opener="<|tool_call|>", listed=True),
    "llama3": ToolFormat(
        signature=r'(?s)\A(?=.*ipython)(?=.*"parameters")', arguments_key="parameters", optional_token="<|python_tag|>"
    ),
    "hermes": ToolFormat(
        signature=r"""(?s)<tool_call>.{0,100}?\{\\?["']name""", opener="<tool_call>", closer="</tool_call>"
    ),
}

RESULT_TAGS = Tags("<tool_response>", "</tool_response>")
MARKERS = frozenset(
    {*RESULT_TAGS, *(tag for tags in REASONING_TAGS for tag in tags)}
    | {marker for form in TOOL_FORMATS.values() for marker in form.markers}
)
"""The texts that set reasoning, calls and results apart in any of the formats."""


@dataclass(frozen=True, kw_only=True)
class Function:
    """A function that the model is offered as a tool."""

    name: str
    parameters: Mapping[str, Any] | None = None
    """The JSON schema of its arguments. None means that it takes none."""
    strict: bool = False
    """True if a schema that cannot be enforced in full is to be refused."""


@dataclass(frozen=True, kw_only=True)
class ReplyLayout:
    """What one chat reply may hold: reasoning, and then an answer or tool calls."""

    thinking: Thinking = "never"
    tags: Tags | None = REASONING_TAGS[0]
    """The markers around the reasoning, or None if the model has none. It may reason although that is turned off."""
    format: ToolFormat
    functions: Sequence[Function] = ()
    """The functions that the prompt lists."""
    callable: Sequence[Function] = ()
    """The functions that the reply may call."""
    must_call: bool = False
    parallel_calls: bool = False
    written: str = ""
    """The start of the answer, if the reply continues a message."""

    def markers(self) -> list[str]:
        """Return the texts that the parser must see, even if the tokenizer holds them as special tokens."""
        of_format = self.format.markers if self.functions or self.format.channels else ()
        return [*(self.tags or ()), *of_format]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
