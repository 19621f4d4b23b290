"""Writes the grammar of a whole chat reply, in llguidance's Lark: reasoning, and then an answer or tool calls."""

import json
from collections.abc import Callable

from foredraft.sampling.grammar import ANSWER, JSON_STYLE
from foredraft.text.reply_formats import END_THINK, THINK, Function, ReplyLayout

_ANYTHING = "/(?s:.*)/"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_grammar(layout: ReplyLayout, *, structured: bool, special_token: Callable[[str], int | None]) -> str | None:
    """Return the `frame` for `Grammars.start`, or None if the reply needs no grammar beyond its structured output.

    `structured` says whether the answer is structured output. `special_token` is `Grammars.special_token`.
    """
    if not layout.functions and not (structured and layout.thinking != "never"):
        return None
    return _GrammarWriter(layout, special_token).write(structured)


class _GrammarWriter:
    def __init__(self, layout: ReplyLayout, special_token: Callable[[str], int | None]) -> None:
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
        self._rules.append(f"THOUGHT: {_ANYTHING} & ~{_containing(END_THINK)}")
        if opening.startswith('"'):  # This must be one lexeme, or prose would take the marker as its own start.
            thought = self._up_to("thought", f"{opening} {_ANYTHING}", END_THINK, f"({opening} THOUGHT)")
        else:
            thought = f"{opening} {self._up_to('thought', _ANYTHING, END_THINK, 'THOUGHT')}"
        return f"({thought} /\\n\\n?/?){'?' if opening else ''}"

    def _prose(self) -> str:
        """Match any text that the parser would not take for a call, or for reasoning."""
        form = self._layout.format
        if form.opener:
            return f"{self._not_reasoning()} & ~{_containing(form.opener)}"
        headers = " | ".join(_literal(form.header(function.name)) for function in self._layout.functions)
        return f"{self._not_reasoning()} & ~(/\\s*/ ({headers}) {_ANYTHING})"

    def _not_reasoning(self) -> str:
        if self._layout.thinking != "may":
            return _ANYTHING
        return f"({_ANYTHING} & ~(/\\s*/ {_literal(THINK)} {_ANYTHING}))"

    def _calls(self, *, after_prose: bool) -> str:
        layout, form = self._layout, self._layout.format
        more = f"{self._any_function(form.next_header)}*" if form.separator and layout.parallel_calls else ""
        ending = f"{_literal(form.tail)} {self._marker(form.closer)}"
        self._rules.append(f"call: {self._any_function(form.header)} {more} {ending}")
        if not form.opener:
            token = self._special_token(form.optional_token)
            return "call" if token is None else f"<[{token}]>? call"
        opener = self._marker(form.opener)
        first = self._up_to("preamble", self._not_reasoning(), form.opener, "PROSE") if after_prose else opener
        repeats = layout.parallel_calls and not form.separator
        return f'{first} call ("\\n" {opener} call)*' if repeats else f"{first} call"

    def _any_function(self, header: Callable[[str], str]) -> str:
        """Match the header and the arguments of one of the callable functions."""
        each = (f"{_literal(header(function.name))} %json {_schema(function)}" for function in self._layout.callable)
        return f"({' | '.join(each)})"

    def _up_to(self, rule: str, text: str, marker: str, text_without_marker: str) -> str:
        """Match text up to and including the marker's first occurrence."""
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


def _containing(text: str) -> str:
    return f"({_ANYTHING} {_literal(text)} {_ANYTHING})"


def _schema(function: Function) -> str:
    """Unless a tool is strict, the keywords that llguidance cannot enforce are ignored."""
    options = {"x-guidance": JSON_STYLE | {"lenient": not function.strict}}
    return json.dumps({**(function.parameters or _NO_ARGUMENTS), "type": "object", **options})
