"""Splits a chat reply into reasoning, content and tool calls as it streams, however it is cut into pieces."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from foredraft.text.call_syntax import read_calls
from foredraft.text.markers import safe_length
from foredraft.text.reply_formats import ReplyLayout, any_of

_JSON_MARKS = re.compile(r'[{}"\\]')
_LONGEST_HEAD = 2048  # No match of `ToolFormat.head` is longer than this.


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]
    """The text of a "call" is the function's name. The parts that follow it hold the arguments."""
    text: str


class ReplyParser:
    """A state machine. Each state is a method that consumes what it can of the text and may name the next state.

    Text is held back while it may become a marker. White space beside reasoning or a call is dropped. The reply's
    grammar has made sure that a well-formed call follows each opener.
    """

    def __init__(self, layout: ReplyLayout) -> None:
        self._form, self._tags = layout.format, layout.tags
        self._openers = [self._form.opener] if layout.callable and self._form.opener else []
        self._may_start_with_call = bool(layout.callable) and not self._form.opener
        self._names = {function.name: function.parameters for function in layout.callable}
        self._state = {"never": self._start, "may": self._opening, "begun": self._reasoning}[layout.thinking]
        self._held = ""
        self._fresh = True  # None of the current reasoning or content has been returned yet.
        self._after_marker = layout.thinking == "begun"
        self._depth, self._in_string = 0, False
        self._unnamed: list[str] | None = None  # These are the arguments of a call whose name is yet to come.
        self._body: list[str] = []  # This is the text so far of a call that is not JSON.

    def feed(self, text: str) -> Iterator[Part]:
        """Add more of the reply, and yield the parts that are now certain."""
        self._held += text
        state = None
        while state != self._state:
            state = self._state
            yield from (part for part in state() if part.text)

    def resume(self, text: str) -> list[Part]:
        """Read the start of the reply, which the caller has written. Return the parts of any call that it began."""
        parts = [part for part in self.feed(text) if part.kind in ("call", "arguments")]
        if self._state in (self._start, self._content) and not self._held.strip():
            self._held = ""
        starts = [index for index, part in enumerate(parts) if part.kind == "call"]
        is_open = self._state in (self._arguments, self._tail) and self._unnamed is None
        return parts[starts[-1] :] if is_open else []

    def finish(self) -> Iterator[Part]:
        """At the end of the reply, yield the held text that did not become a marker after all."""
        rest = self._held.lstrip() if self._fresh and self._after_marker else self._held
        if self._state == self._reasoning and rest.strip():
            yield Part("reasoning", rest.rstrip())
        elif self._state in (self._opening, self._reasoned, self._start, self._content) and rest:
            yield Part("content", rest)

    def _opening(self) -> Iterable[Part]:
        start, opener = self._held.lstrip(), self._tags.opener
        if start.startswith(opener):
            self._held, self._state, self._after_marker = start[len(opener) :], self._reasoning, True
        elif not opener.startswith(start):
            self._state = self._start
        return ()

    def _reasoning(self) -> Iterable[Part]:
        text, found = self._take_until([self._tags.closer])
        if found:
            self._state = self._reasoned
        return [Part("reasoning", text)]

    def _reasoned(self) -> Iterable[Part]:
        """Drop any further closers. After a tool's result, SmolLM3 often closes its reasoning twice."""
        start, closer = self._held.lstrip(), self._tags.closer
        while start.startswith(closer):
            start = start.removeprefix(closer).lstrip()
        self._held = start
        if not closer.startswith(start):
            self._state = self._start
        return ()

    def _start(self) -> Iterable[Part]:
        """In a format without an opener, wait until it is clear whether the reply starts with a call."""
        start = self._held.lstrip()
        if not self._may_start_with_call or start[:1] not in "{":
            self._state = self._content
        elif re.match(self._form.head(any_of(self._names)), start if self._after_marker else self._held):
            self._state = self._head
        elif len(start) > _LONGEST_HEAD or "{" in start[1:] or "}" in start:
            self._state = self._content
        return ()

    def _content(self) -> Iterable[Part]:
        text, found = self._take_until(self._openers)
        if found:
            self._state = self._head if self._form.syntax == "json" else self._translated
        return [Part("content", text)]

    def _translated(self) -> Iterable[Part]:
        """Hold a call that is not JSON back until it ends, and then give it as JSON."""
        text, found, rest = self._held.partition(self._form.closer)
        length = len(text) if found else safe_length(text, [self._form.closer])
        self._body.append(text[:length])
        self._held = rest if found else text[length:]
        if not found:
            return ()
        calls = read_calls(self._form.syntax, "".join(self._body), self._names)
        self._body, self._state = [], self._content
        return [part for name, arguments in calls for part in (Part("call", name), Part("arguments", arguments))]

    def _head(self) -> Iterable[Part]:
        start = self._held.lstrip().lstrip("[," if self._form.listed else "").lstrip()
        if start.startswith("]"):
            self._state = self._ended
        elif found := re.match(self._form.head(r'(?P<name>[^"\[]+)'), start):
            self._held, self._state = start[found.end() :], self._arguments
            return [Part("call", found["name"])]
        elif not self._form.name_end and (found := re.match(self._form.head(None), start)):
            self._held, self._state, self._unnamed = start[found.end() :], self._arguments, []
        return ()

    def _arguments(self) -> Iterable[Part]:
        held, at = self._held if self._depth else self._held.lstrip(), 0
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
                    end, self._state = at, self._tail
                    break
        self._held = held[end:]
        if self._unnamed is None:
            return [Part("arguments", held[:end])]
        self._unnamed.append(held[:end])
        return ()

    def _tail(self) -> Iterable[Part]:
        form, unnamed = self._form, self._unnamed
        tail = form.tail(None if unnamed is None else '(?P<name>[^"]+)')
        if not (found := re.match(tail + (rf"\s*{re.escape(form.closer)}" if form.closer else ""), self._held)):
            return ()
        self._held, self._unnamed = self._held[found.end() :], None
        self._state = self._head if form.listed else self._content if form.opener else self._ended
        return () if unnamed is None else [Part("call", found["name"]), Part("arguments", "".join(unnamed))]

    def _ended(self) -> Iterable[Part]:
        return ()

    def _take_until(self, markers: list[str]) -> tuple[str, bool]:
        """Take the text up to a marker, and that marker. If there is none, take what cannot start one."""
        held = self._held.lstrip() if self._fresh and self._after_marker else self._held
        for marker in markers:
            text, found, rest = held.partition(marker)
            if found:
                self._held, self._fresh, self._after_marker = rest, True, True
                return text.rstrip(), True
        text = held[: safe_length(held, markers)].rstrip() if markers else held
        self._held, self._fresh = held[len(text) :], self._fresh and not text
        return text, False
