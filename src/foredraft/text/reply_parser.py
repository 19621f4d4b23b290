"""Splits a chat reply into reasoning, content and tool calls as it streams, however it is cut into pieces."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from foredraft.text.reply_formats import END_THINK, THINK, ReplyLayout

_JSON_MARKS = re.compile(r'[{}"\\]')


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]
    """The text of a "call" is the function's name. The parts that follow it hold the arguments."""
    text: str


class ReplyParser:
    """A state machine. Each state is a method that consumes what it can of the text and may name the next state.

    Text is held back while it may become a marker. White space beside reasoning or a call is dropped.
    """

    def __init__(self, layout: ReplyLayout) -> None:
        form = layout.format
        self._names = {form.opener + form.header(each.name): each.name for each in layout.callable}
        self._next_names = {form.next_header(each.name): each.name for each in layout.callable if form.separator}
        self._calls_anywhere = bool(form.opener)
        self._ending = form.tail + form.closer
        self._state = {"never": self._content, "may": self._opening, "begun": self._reasoning}[layout.thinking]
        self._held = ""
        self._fresh = True  # None of the current reasoning or content has been returned yet.
        self._after_marker = layout.thinking == "begun"
        self._depth, self._in_string = 0, False
        self._called = False

    def feed(self, text: str) -> Iterator[Part]:
        """Add more of the reply, and yield the parts that are now certain."""
        self._held += text
        state = None
        while state != self._state:
            state = self._state
            yield from (part for part in state() if part.text)

    def finish(self) -> Iterator[Part]:
        """At the end of the reply, yield the held text that did not become a marker after all."""
        rest = self._held.lstrip() if self._fresh and self._after_marker else self._held
        if self._state == self._reasoning and rest.strip():
            yield Part("reasoning", rest.rstrip())
        elif self._state in (self._opening, self._content) and rest and not self._called:
            yield Part("content", rest)

    def _opening(self) -> Iterable[Part]:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._state, self._after_marker = start[len(THINK) :], self._reasoning, True
        elif not THINK.startswith(start):
            self._state = self._content
        return ()

    def _reasoning(self) -> Iterable[Part]:
        text, marker = self._take_until([END_THINK])
        if marker:
            self._state = self._content
        return [Part("reasoning", text)]

    def _content(self) -> Iterable[Part]:
        start = self._held.lstrip()
        at_start = self._fresh and any(name.startswith(start) or start.startswith(name) for name in self._names)
        text, header = self._take_until(list(self._names) if self._calls_anywhere or at_start else [])
        if not header:
            return [Part("content", text)]
        self._state, self._called = self._arguments, True
        return [Part("content", text), Part("call", self._names[header])]

    def _arguments(self) -> Iterable[Part]:
        held, at = self._held, 0
        end = len(held)
        while mark := _JSON_MARKS.search(held, at):
            at = mark.end()
            if mark[0] == "\\":
                # The character that a backslash escapes may not have arrived yet.
                end, at = mark.start() if at == len(held) else end, at + 1
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    end, self._state = at, self._closing
                    break
        self._held = held[end:]
        return [Part("arguments", held[:end])]

    def _closing(self) -> Iterable[Part]:
        for header, name in self._next_names.items():
            if self._held.startswith(header):
                self._held, self._state = self._held[len(header) :], self._arguments
                return [Part("call", name)]
        if len(self._held) >= len(self._ending) and not any(each.startswith(self._held) for each in self._next_names):
            self._held, self._state = self._held[len(self._ending) :], self._content
        return ()

    def _take_until(self, markers: list[str]) -> tuple[str, str | None]:
        """Take the text up to the first marker, and that marker. If there is none, take what cannot start one."""
        held = self._held.lstrip() if self._fresh and self._after_marker else self._held
        if found := [(held.find(marker), marker) for marker in markers if marker in held]:
            at, marker = min(found)
            self._held, self._fresh, self._after_marker = held[at + len(marker) :], True, True
            return held[:at].rstrip(), marker
        text = held[: _first_possible(held, markers)].rstrip() if markers else held
        self._held, self._fresh = held[len(text) :], self._fresh and not text
        return text, None


def _first_possible(text: str, markers: list[str]) -> int:
    """Find the longest suffix of the text that may grow into a marker. All markers share their first character."""
    first = markers[0][0]
    at = text.find(first, max(0, len(text) - max(map(len, markers))))
    while at >= 0 and not any(marker.startswith(text[at:]) for marker in markers):
        at = text.find(first, at + 1)
    return len(text) if at < 0 else at
