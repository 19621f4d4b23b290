"""The grammar of a whole chat reply: reasoning, and then an answer or calls to tools. It is in llguidance's Lark."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from foredraft.sampling.grammar import ANSWER, JSON_STYLE
from foredraft.server.protocol import Function
from foredraft.server.tool_formats import END_THINK, THINK, ToolFormat

Thinking = Literal["never", "may", "begun"]
"""Whether a reply has reasoning. Some templates open it themselves."""

_ANYTHING = "/(?s:.*)/"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What one reply may hold."""

    thinking: Thinking = "never"
    format: ToolFormat
    functions: Sequence[Function] = ()
    """Those that the model was told of."""
    callable: Sequence[Function] = ()
    must_call: bool = False
    several_calls: bool = False


def frame(layout: Layout, *, structured: bool, special_token: Callable[[str], int | None]) -> str | None:
    """None if the reply needs no grammar beyond its structured output."""
    if not layout.functions and not (structured and layout.thinking != "never"):
        return None
    return _Frame(layout, special_token).write(structured)


class _Frame:
    def __init__(self, layout: Layout, special_token: Callable[[str], int | None]) -> None:
        self._layout = layout
        self._special_token = special_token
        self._rules: list[str] = []

    def write(self, structured: bool) -> str:
        layout = self._layout
        forms = []
        if not layout.must_call:
            forms.append(ANSWER if structured else "PROSE")
        if layout.callable:
            forms.append(self._calls(after_prose=not (layout.must_call or structured)))
        if not (layout.must_call or structured):
            self._rules.append(f"PROSE: {self._prose()}")
        return "\n".join([f"start: {self._reasoning()} ({' | '.join(forms)})", *self._rules])

    def _reasoning(self) -> str:
        if self._layout.thinking == "never":
            return ""
        opening = "" if self._layout.thinking == "begun" else self._marker(THINK)
        self._rules.append(f"THOUGHT: {_ANYTHING} & ~{_holding(END_THINK)}")
        if opening.startswith('"'):  # as one lexeme, or prose would take the marker for its own start
            thought = self._up_to("thought", f"{opening} {_ANYTHING}", END_THINK, f"({opening} THOUGHT)")
        else:
            thought = f"{opening} {self._up_to('thought', _ANYTHING, END_THINK, 'THOUGHT')}"
        return f'({thought} "\\n\\n"?){"?" if opening else ""}'

    def _prose(self) -> str:
        """Any text that the parser would not take for a call, or for reasoning."""
        form = self._layout.format
        if form.opener:
            return f"{self._not_reasoning()} & ~{_holding(form.opener)}"
        headers = " | ".join(_literal(form.header(function.name)) for function in self._layout.functions)
        return f"{self._not_reasoning()} & ~(/\\s*/ ({headers}) {_ANYTHING})"

    def _not_reasoning(self) -> str:
        if self._layout.thinking != "may":
            return _ANYTHING
        return f"({_ANYTHING} & ~(/\\s*/ {_literal(THINK)} {_ANYTHING}))"

    def _calls(self, *, after_prose: bool) -> str:
        layout, form = self._layout, self._layout.format
        each = (f"{_literal(form.header(function.name))} %json {_schema(function)}" for function in layout.callable)
        self._rules.append(f"call: ({' | '.join(each)}) {_literal(form.tail)} {self._marker(form.closer)}")
        if not form.opener:
            token = self._special_token(form.optional_token)
            return "call" if token is None else f"<[{token}]>? call"
        opener = self._marker(form.opener)
        first = self._up_to("preamble", self._not_reasoning(), form.opener, "PROSE") if after_prose else opener
        return f'{first} call ("\\n" {opener} call)*' if layout.several_calls else f"{first} call"

    def _up_to(self, rule: str, text: str, marker: str, text_without_marker: str) -> str:
        """Text, and then the marker's first occurrence."""
        if (token := self._special_token(marker)) is not None:
            return f"{text_without_marker}? <[{token}]>"
        self._rules.append(f"{rule}[lazy]: {text} {_literal(marker)}")
        return rule

    def _marker(self, text: str) -> str:
        if not text:
            return ""
        token = self._special_token(text)
        return _literal(text) if token is None else f"<[{token}]>"


def _literal(text: str) -> str:
    return json.dumps(text)


def _holding(text: str) -> str:
    return f"({_ANYTHING} {_literal(text)} {_ANYTHING})"


def _schema(function: Function) -> str:
    """Unless a tool is strict, the keywords that llguidance cannot enforce are passed over."""
    options = {"x-guidance": JSON_STYLE | {"lenient": not function.strict}}
    return json.dumps((function.parameters or _NO_ARGUMENTS) | {"type": "object"} | options)
