"""Writes the grammar of a whole chat reply, in llguidance's Lark: reasoning, and then an answer or tool calls."""

import json
import re
from collections.abc import Callable

from foredraft.params import StructuredOutputsParams
from foredraft.sampling.structured.spec import ANSWER, ANYTHING, GrammarSpec, arguments_rule, containing, lark_regex
from foredraft.text.call_syntax import GEMMA_QUOTE
from foredraft.text.reply_formats import CALL_ID, SPACE, ReplyLayout, any_of


def reply_grammar(
    layout: ReplyLayout | None, structure: StructuredOutputsParams | None, special_token: Callable[[str], int | None]
) -> GrammarSpec | None:
    """Describe the grammar of a reply, or return None if it needs none. `special_token` is that of `Grammars`."""
    fields = vars(structure) if structure else None
    is_framed = layout and (layout.thinking != "never" or (layout.format.channels and not layout.written))
    if not (layout and (layout.functions or (structure and is_framed))):
        return GrammarSpec(structure=fields) if fields else None
    writer = (_HarmonyWriter if layout.format.channels else _FrameWriter)(layout, special_token)
    return GrammarSpec(
        structure=fields,
        frame=writer.write(structured=bool(structure)),
        functions=list(map(vars, layout.callable)),
        syntax=layout.format.syntax,
        closer=layout.format.closer,
        quote_token=special_token(GEMMA_QUOTE),
    )


class _FrameWriter:
    def __init__(self, layout: ReplyLayout, special_token: Callable[[str], int | None]) -> None:
        self._layout = layout
        self._special_token = special_token
        self._rules: list[str] = []

    def write(self, *, structured: bool) -> str:
        layout, has_prose = self._layout, not (self._layout.must_call or structured)
        forms = []
        if not layout.must_call:
            forms.append(f"@{ANSWER}" if structured else "PROSE")
        if layout.callable:
            forms.append(self._calls(has_prose=has_prose))
        if has_prose:
            self._rules.append(f"PROSE: {self._prose()}")
        return "\n".join([f"start: {self._reasoning()} ({' | '.join(forms)})", *self._rules])

    def _reasoning(self) -> str:
        layout = self._layout
        if layout.thinking == "never":
            return ""
        opening, closer = "" if layout.thinking == "begun" else self._marker(layout.tags.opener), layout.tags.closer
        self._rules.append(f"THOUGHT: {ANYTHING} & ~{containing(closer)}")
        if opening.startswith('"'):  # This must be one lexeme, or prose would take the marker as its own start.
            thought = self._up_to("thought", f"{opening} {ANYTHING}", closer, f"({opening} THOUGHT)")
        else:
            thought = f"{opening} {self._up_to('thought', ANYTHING, closer, 'THOUGHT')}"
        return f"({thought} /\\n\\n?/?){'?' if opening else ''}"

    def _prose(self) -> str:
        """Match any text that the parser would not take for a call, or for reasoning."""
        form = self._layout.format
        if form.opener:
            return f"{self._not_reasoning()} & ~{containing(form.opener)}"
        head = form.head(any_of(function.name for function in self._layout.functions))
        return f"{self._not_reasoning()} & ~({lark_regex(head)} {ANYTHING})"

    def _not_reasoning(self) -> str:
        if self._layout.thinking != "may":
            return ANYTHING
        return f"({ANYTHING} & ~(/\\s*/ {_literal(self._layout.tags.opener)} {ANYTHING}))"

    def _calls(self, *, has_prose: bool) -> str:
        layout, form = self._layout, self._layout.format
        forms = (self._call(function.name, arguments_rule(index)) for index, function in enumerate(layout.callable))
        self._rules.append("call: " + "\n | ".join(forms))
        if not form.opener:
            token = self._special_token(form.optional_token)
            return "call" if token is None else f"<[{token}]>? call"
        opener, repeats, space = self._marker(form.opener), layout.parallel_calls, lark_regex(SPACE)
        first = self._up_to("preamble", self._not_reasoning(), form.opener, "PROSE") if has_prose else opener
        if form.syntax == "python":
            more = f"({lark_regex(f'{SPACE},{SPACE}')} call)*" if repeats else ""
            return f'{first} "[" call {more} "]" {self._marker(form.closer)}'
        if form.listed:
            more = f"({lark_regex(SPACE + ',')} call)*" if repeats else ""
            opening, closing = lark_regex(SPACE + r"\["), lark_regex(SPACE + r"\]")
            return f"{first} {opening} call {more} {closing}"
        call = f"call {space} {self._marker(form.closer)}" if form.closer else "call"
        # No prose may follow a call, since models use it to make up the result.
        more = f"({space} {opener} {call})* {space}" if repeats else ""
        return f"{first} {call} {more}"

    def _call(self, name: str, arguments: str) -> str:
        form, pattern = self._layout.format, any_of([name])
        if form.syntax != "json":
            head = {"xml": f"{SPACE}<function={pattern}>", "gemma": f"call:{pattern}", "python": pattern}[form.syntax]
            return f"{lark_regex(head)} {arguments}"
        if form.name_end:
            call_id = f"({self._marker(form.id_start)} {lark_regex(CALL_ID)})?"
            return f"{_literal(name)} {call_id} {self._marker(form.name_end)} {arguments}"
        # A forced call spends no tokens on members that say nothing, unless its family always writes an id.
        extras = not self._layout.must_call or form.id_length is not None
        orders = [
            (form.head(pattern, extras=extras), form.tail(extras=extras)),
            *([(form.head(None, extras=extras), form.tail(pattern, extras=extras))] if form.opener else []),
        ]
        return " | ".join(f"{lark_regex(head)} {arguments} {lark_regex(tail)}" for head, tail in orders)

    def _up_to(self, rule: str, text: str, marker: str, text_without_marker: str) -> str:
        """Match text up to and including the marker's first occurrence."""
        if (token := self._special_token(marker)) is not None:
            return f"{text_without_marker}? <[{token}]>"
        self._rules.append(f"{rule}[lazy]: {text} {_literal(marker)}")
        return rule

    def _marker(self, text: str) -> str:
        """Match a marker, which may be a run of special tokens and text."""
        parts = ((part, self._special_token(part)) for part in filter(None, re.split("(<[^<>]+>)", text)))
        return " ".join(_literal(part) if token is None else f"<[{token}]>" for part, token in parts)


class _HarmonyWriter(_FrameWriter):
    """Writes the frame of gpt-oss's messages; see `text/harmony.py`."""

    def write(self, *, structured: bool) -> str:
        layout, marker = self._layout, self._marker
        self._rules.append(f"TEXT: {ANYTHING} & ~{containing('<|end|>')}")
        ended = f"{self._up_to('ended', ANYTHING, '<|end|>', 'TEXT')} {marker('<|start|>assistant')}"
        thought = {"never": "", "may": f"({marker(layout.tags.opener)} {ended})?", "begun": ended}[layout.thinking]
        header = "" if layout.written else marker("<|channel|>final<|message|>")
        forms = [] if layout.must_call else [f"{header} {f'@{ANSWER}' if structured else 'TEXT?'}"]
        if layout.callable:
            calls = (self._call(each.name, arguments_rule(index)) for index, each in enumerate(layout.callable))
            self._rules.append("call: " + "\n | ".join(calls))
            forms.append(f"({marker('<|channel|>commentary<|message|>')} {ended})? call")
        return "\n".join([f"start: {thought} ({' | '.join(forms)})", *self._rules])

    def _call(self, name: str, arguments: str) -> str:
        """The recipient comes before the channel or after it."""
        marker, recipient = self._marker, _literal(f" to=functions.{name}")
        channel, kind = marker("<|channel|>commentary"), f'(" "? {marker("<|constrain|>")} "json" | " json")?'
        return f"({recipient} {channel} | {channel} {recipient}) {kind} {marker('<|message|>')} {arguments}"


def _literal(text: str) -> str:
    return json.dumps(text)
