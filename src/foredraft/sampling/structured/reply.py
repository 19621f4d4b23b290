"""Writes the grammar of a whole chat reply, in llguidance's Lark: reasoning, and then an answer or tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from foredraft.params import StructuredOutputsParams
from foredraft.sampling.structured.spec import (
    ANSWER,
    ANYTHING,
    GrammarSpec,
    arguments_rule,
    containing,
    lark_regex,
    starting,
)
from foredraft.text.call_syntax import GAP, GEMMA_QUOTE, XML_TAGS
from foredraft.text.reply_formats import CALL_ID, GEMMA_TAGS, HARMONY_TAGS, NEXT_MESSAGE, SPACE, ReplyLayout, any_of

_SPACE = f"{lark_regex(SPACE)}?"
_MOST_UNNAMED = 128  # Arguments may come before their function's name among so many, since all are then tried at once.


def reply_grammar(
    layout: ReplyLayout | None, structure: StructuredOutputsParams | None, special_token: Callable[[str], int | None]
) -> GrammarSpec | None:
    """Describe the grammar of a reply, or return None if it needs none. `special_token` is that of `Grammars`."""
    fields = vars(structure) if structure else None
    if not (layout and (layout.functions or (structure and _is_framed(layout)))):
        return GrammarSpec(structure=fields) if fields else None
    channels = layout.format.channels
    writer = _HarmonyWriter if channels == HARMONY_TAGS else _GlimmerWriter if channels else _FrameWriter
    return GrammarSpec(
        structure=fields,
        frame=writer(layout, special_token, structured=bool(structure)).write(),
        functions=list(map(vars, layout.callable)),
        syntax=layout.format.syntax,
        markers=layout.markers(),
        quote_token=special_token(GEMMA_QUOTE),
    )


def _is_framed(layout: ReplyLayout) -> bool:
    """Whether something may come before a structured answer. Gemma 4 opens a thought even if reasoning is off."""
    has_header = bool(layout.format.channels) or layout.tags == GEMMA_TAGS
    return layout.thinking != "never" or (has_header and not layout.written)


class _Text(NamedTuple):
    """The Lark expressions for a stretch of free text."""

    whole: str
    up_to: Mapping[str, str]
    """The same, up to and including each of some markers."""


class _FrameWriter:
    def __init__(self, layout: ReplyLayout, special_token: Callable[[str], int | None], *, structured: bool) -> None:
        self._layout, self._form = layout, layout.format
        self._special_token = special_token
        self._structured = structured
        self._rules: list[str] = []
        self._names = [function.name for function in layout.callable]
        self._signs = self._form.call_signs(self._names) if self._names else {}

    def write(self) -> str:
        if self._names:
            self._rules.append(f"call: {self._call()}")
        return "\n".join([f"start: {self._start()}", *self._rules])

    def _start(self) -> str:
        layout, form = self._layout, self._form
        has_prose = not (layout.must_call or self._structured)
        if has_prose and form.opener:  # A call may begin anywhere, so it does not matter where the reasoning ends.
            return self._prose_or_calls()
        forms = [] if layout.must_call else [f"@{ANSWER}" if self._structured else self._unmarked_prose()]
        if self._names and form.opener:
            forms.append(self._calls({marker: self._marker(marker) for marker in self._signs}))
        elif self._names:
            token = self._special_token(form.optional_token)
            forms.append("call" if token is None else f"<[{token}]>? call")
        if not (layout.tags and (has_prose or _is_framed(layout))):
            return " | ".join(forms)
        opening = "" if layout.thinking == "begun" else self._marker(layout.tags.opener)
        thought = self._text(self._signs | {layout.tags.closer: ""})
        start = f"({opening} {thought.up_to[layout.tags.closer]} /\\n\\n?/?){'?' * bool(opening)} ({' | '.join(forms)})"
        return f"{start} | {opening} ({self._calls(thought.up_to)})" if self._signs else start

    def _prose_or_calls(self) -> str:
        if self._names:
            prose = self._text(self._signs)
            return f"{prose.whole} | {self._calls(prose.up_to)}"
        return self._text({}, self._no_call()).whole

    def _no_call(self) -> str:
        """Where no function may be called, an opener can only be mentioned, after a space, a quote or a bracket."""
        marker = any_of(self._form.call_signs([]))
        call = rf"(?s:.*[^ `'\x22(])?{marker}|(?s:.*){re.escape(self._form.opener)}[\n\[{{A-Za-z]"
        return f" & ~{starting(call)}"

    def _unmarked_prose(self) -> str:
        """For a format without an opener, match any text that the parser would not take for a call or for reasoning."""
        (before, between), tags = self._form.head("NAME").split("NAME"), self._layout.tags
        first = f"(?:{before}|{any_of(tags)})" if tags else before
        call = any_of(function.name for function in self._layout.functions) + between
        others = (self._text({}, f" & ~{starting(pattern)}").whole for pattern in (rf"\s*{first}", call))
        return f" | {lark_regex(before)} ".join(others)

    def _text(self, signs: Mapping[str, str], condition: str = "") -> _Text:
        """Match free text. It may hold each marker of `signs`, but not where that marker's pattern follows it.

        llguidance's lexer cannot go back, so each occurrence ends a lexeme, after which both the text and what the
        pattern announces are tried. An empty pattern follows always.
        """
        name = f"text_{len(self._rules)}"
        plain = ANYTHING + "".join(f" & ~{containing(marker)}" for marker in signs) + condition
        up_to = {marker: f"{name}_to_{index}" for index, marker in enumerate(signs)}
        # A stretch starts the text, or follows a marker that was only mentioned.
        stretches = [("", ""), *((up_to[marker], f" & ~{starting(sign)}") for marker, sign in signs.items() if sign)]
        wholes = []
        for index, (before, unannounced) in enumerate(stretches):
            self._rules.append(f"{name.upper()}_{index}: {plain}{unannounced}")
            wholes.append(f"{before} {name.upper()}_{index}?")
        for marker, rule in up_to.items():
            forms = []
            for index, (before, unannounced) in enumerate(stretches):
                self._rules.append(f"{rule}_{index}[lazy]: (({plain}) {_literal(marker)}){unannounced}")
                forms.append(f"{before} {rule}_{index}")
            if (token := self._special_token(marker)) is not None:
                forms.append(f"({' | '.join(wholes)}) <[{token}]>")
            self._rules.append(f"{rule}: {' | '.join(forms)}")
        return _Text(f"({' | '.join(wholes)})", up_to)

    def _calls(self, up_to: Mapping[str, str]) -> str:
        """Match calls, after the expression that `up_to` gives for the marker that starts them."""
        form, tags, repeats = self._form, self._layout.tags, self._layout.parallel_calls
        if xml := XML_TAGS.get(form.syntax):
            opened = f"{lark_regex(GAP + re.escape(xml.function))} call"
            first = f"({up_to[form.opener]} {opened} | {up_to[xml.function]} call)"
            later = f"({self._marker(form.opener)} {opened} | {_literal(xml.function)} call)"
            end = f"({_SPACE} {self._marker(form.closer)})?"
        else:
            first, later = (f"{each} {self._block()}" for each in (up_to[form.opener], self._marker(form.opener)))
            end = f"{_SPACE} {self._marker(form.closer)}" if form.closer else ""
        if tags and self._layout.thinking != "never" and not form.channels:  # The call may be inside the reasoning.
            end += f" ({_SPACE} {self._marker(tags.closer)} /\\n/?)?"
        # No prose may follow a call, since models use it to make up the result.
        more = f"({self._between_calls()} {later} {end})* {_SPACE}" if repeats and not form.listed else ""
        return f"{first} {end} {more}"

    def _between_calls(self) -> str:
        return _SPACE

    def _block(self) -> str:
        """What follows one opener."""
        form, repeats = self._form, self._layout.parallel_calls
        if not (form.listed or form.syntax == "python"):
            return "call"
        padding = "" if form.listed else SPACE  # A call in JSON starts with white space of its own.
        calls = f"call ({lark_regex(f'{SPACE},{padding}')} call)*" if repeats else "call"
        opening, closing = lark_regex(rf"{GAP}\[{padding}"), lark_regex(rf"{SPACE}\]")
        return f"{opening} {calls} {closing}" if form.listed else f"({opening} {calls} {closing} | {calls})"

    def _call(self) -> str:
        """Match one call. What the functions have in common is written once, so that there may be a thousand."""
        form = self._form
        if xml := XML_TAGS.get(form.syntax):
            return self._named(_literal(xml.name_end))
        if form.syntax != "json":
            return f"{lark_regex(GAP + 'call:')} {self._named()}" if form.syntax == "gemma" else self._named()
        if form.name_end:
            between = f"({self._marker(form.id_start)} {lark_regex(CALL_ID)})? {self._marker(form.name_end)}"
            return f"{self._named(between)} | {self._named(between, ' ')}"
        # A forced call spends no tokens on members that say nothing, unless its family always writes an id.
        extras = not self._layout.must_call or form.writes_ids
        before, between = form.head("NAME", extras=extras).split("NAME")
        if not form.opener:  # Prose may go on alike, so one lexeme must reach from the name to the arguments.
            heads = (lark_regex(re.escape(name) + between) for name in self._names)
            calls = (f"{head} {arguments_rule(index)}" for index, head in enumerate(heads))
            return f"{lark_regex(before)} ({' | '.join(calls)}) {lark_regex(form.tail(extras=extras))}"
        orders = [f"{lark_regex(before)} {self._named(lark_regex(between))} {lark_regex(form.tail(extras=extras))}"]
        if len(self._names) <= _MOST_UNNAMED:
            between, after = map(lark_regex, form.tail("NAME", extras=extras).split("NAME"))
            calls = (f"{arguments_rule(index)} {between} {_literal(name)}" for index, name in enumerate(self._names))
            orders.append(f"{lark_regex(form.head(None, extras=extras))} ({' | '.join(calls)}) {after}")
        return " | ".join(orders)

    def _named(self, between: str = "", lead: str = "") -> str:
        """Match any function's name after the text `lead`, then the expression `between`, and then its arguments."""
        rule = f"named_{len(self._rules)}"
        calls = (f"{_literal(lead + name)} {rule}_to {arguments_rule(index)}" for index, name in enumerate(self._names))
        self._rules += [f"{rule}_to: {between}", f"{rule}: " + "\n | ".join(calls)]
        return rule

    def _marker(self, text: str) -> str:
        """Match a marker, which may be a run of special tokens and text."""
        parts = ((part, self._special_token(part)) for part in filter(None, re.split("(<[^<>]+>)", text)))
        return " ".join(_literal(part) if token is None else f"<[{token}]>" for part, token in parts)


class _MessagesWriter(_FrameWriter):
    """For a reply that is a run of messages, each a header, <|message|>, a text and a marker that ends it."""

    def _start(self) -> str:
        layout, channels = self._layout, self._form.channels
        assert channels
        end, following = channels.closer, self._marker(NEXT_MESSAGE)
        thought_header, remark_header, answer_header = self._headers()
        condition = self._no_call() if self._form.opener and not self._names else ""
        thought = self._text(self._signs | {end: ""})
        prose = self._text(self._signs | {end: any_of(["<|start|>", "<|channel|>"])}, condition)
        thought_end, prose_end = (f"{text.up_to[end]} {following}" for text in (thought, prose))
        answer = f"@{ANSWER}" if self._structured else f"{prose.whole} | {prose.up_to[end]}"
        answers = [] if layout.must_call else [answer]
        answers += [self._calls(prose.up_to)] if self._signs else []
        earlier = [f"{thought_header} {thought_end}"]
        endings = [f"{answer_header} ({' | '.join(answers)})"] if answers else []
        if self._names:
            earlier.append(f"{remark_header} {prose_end}")
            endings.append(self._addressed_calls())
        start = f"({' | '.join(earlier)})* ({' | '.join(endings)})"
        if layout.written:
            return " | ".join([*answers, *[self._addressed_calls()] * bool(self._names)])
        in_thought = f" | {self._calls(thought.up_to)}" if self._signs else ""
        if layout.thinking == "begun":
            return f"{thought_end} {start}{in_thought}"
        return start + in_thought.replace("|", f"| {thought_header}", 1)

    def _headers(self) -> tuple[str, str, str]:
        """Those of reasoning, of a remark before a call, and of the answer."""
        raise NotImplementedError

    def _addressed_calls(self) -> str:
        raise NotImplementedError


class _HarmonyWriter(_MessagesWriter):
    """gpt-oss names a channel in each header, and for a call also the function, which makes the text its arguments."""

    def _headers(self) -> tuple[str, str, str]:
        stray = f'({self._marker("<|channel|>commentary")} " to=assistant"?)?'  # gpt-oss-20b writes this at times.
        return (
            f"{stray} {self._marker(HARMONY_TAGS.opener)}",
            self._marker("<|channel|>commentary<|message|>"),
            f"{stray} {self._marker('<|channel|>final')} {self._header_end()}",
        )

    def _addressed_calls(self) -> str:
        return "call"

    def _call(self) -> str:
        """The recipient comes before the channel or after it."""
        channel, end = f'{self._marker("<|channel|>")} ("commentary" | "analysis")', self._header_end()
        return f'" to=functions." {self._named(f"{channel} {end}")} | {channel} " to=functions." {self._named(end)}'

    def _header_end(self) -> str:
        kind = f'" "? {self._marker("<|constrain|>")} /[A-Za-z]{{1,8}}/ | " json" | " code"'
        return f"({kind})? {self._marker('<|message|>')}"


class _GlimmerWriter(_MessagesWriter):
    """Muse Glimmer addresses each message to itself, the user or a function. The call's own element names it again."""

    def _headers(self) -> tuple[str, str, str]:
        to_user = f'" to=user"? {self._marker("<|message|>")}'
        return self._marker(" to=self<|message|>"), to_user, to_user

    def _addressed_calls(self) -> str:
        return f"{self._recipient()} {self._calls({marker: self._marker(marker) for marker in self._signs})}"

    def _between_calls(self) -> str:
        return f"({_SPACE} | {self._marker('<|eom|>' + NEXT_MESSAGE)} {self._recipient()})"

    def _recipient(self) -> str:
        """Its template offers a function as a namespace, so the model may write the name twice."""
        names = any_of(spelled for name in self._names for spelled in (name, f"{name}.{name}"))
        return f"{lark_regex(f' to={names}')} {self._marker('<|message|>')}"


def _literal(text: str) -> str:
    return json.dumps(text)
