"""Splits a chat reply into reasoning, content and tool calls as it streams, however it is cut into pieces."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from foredraft.text.call_syntax import XML_TAGS, read_calls
from foredraft.text.reply_formats import GEMMA_TAGS, ReplyLayout
from foredraft.text.sections import Sections

_JSON_MARKS = re.compile(r'[{}"\\]')


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]
    """The text of a "call" is the function's name. The parts that follow it hold the arguments."""
    text: str


class ReplyParser:
    """A state machine. Each state is a method that consumes what it can of the text and may name the next state.

    Text is held back while it may become a marker. White space beside reasoning or a call is dropped. The reply's
    grammar has made sure that each call that begins is well formed.
    """

    def __init__(self, layout: ReplyLayout) -> None:
        self._form, self._tags = layout.format, layout.tags
        self._schemas = {function.name: function.parameters for function in layout.callable}
        self._sections = Sections(layout, has_calls=bool(layout.callable))
        self._section = self._sections.first
        self._state = self._text
        self._held = ""
        self._is_whole = False
        self._after_marker = layout.thinking == "begun"  # No text has been returned since a marker.
        self._depth, self._in_string = 0, False
        self._unnamed: list[str] | None = None  # These are the arguments of a call whose name is yet to come.
        self._body: list[str] = []  # This is the text so far of a call that is not JSON.
        self._unread = 0  # How many more characters it must gain before it is read again.

    def feed(self, text: str) -> Iterator[Part]:
        """Add more of the reply, and yield the parts that are now certain."""
        self._held += text
        before = None
        while (now := (self._state, self._section, len(self._held))) != before:
            before = now
            yield from (part for part in self._state() if part.text)

    def resume(self, text: str) -> list[Part]:
        """Read the start of the reply, which the caller has written. Return the parts of any call that it began."""
        parts = [part for part in self.feed(text) if part.kind in ("call", "arguments")]
        if self._state == self._text and not self._held.strip():
            self._held = ""
        starts = [index for index, part in enumerate(parts) if part.kind == "call"]
        is_open = self._state in (self._arguments, self._tail) and self._unnamed is None
        return parts[starts[-1] :] if is_open else []

    def finish(self) -> Iterator[Part]:
        """At the end of the reply, yield the held text that did not become a marker after all."""
        self._is_whole = True
        yield from self.feed("")

    def _text(self) -> Iterable[Part]:
        """Read reasoning or content up to the next boundary."""
        section, step = self._section, self._sections.read(self._section, self._held)
        if self._is_whole and step == (step.length, step.length, section, ""):  # No marker can be completed now.
            if self._is_leftover(self._held[step.end :].strip()):
                self._held = self._held[: step.end]
            step = self._sections.read(section, self._held, is_whole=True)
        text, end = self._held[: step.length], step.end
        has_marker = end > step.length or step.section == "call"
        keeps_space = section == "answer" and (self._is_whole or not self._sections.can_end(section))
        if has_marker or not keeps_space:
            text = text.rstrip()
            end = end if has_marker else len(text)
        text = text.lstrip() if self._after_marker else text
        self._held, self._section = self._held[end:], step.section
        self._after_marker = has_marker or (self._after_marker and not text)
        if step.section == "call":
            self._section = "called"
            self._state = self._arguments if step.function else self._head
            self._state = self._state if self._form.syntax == "json" else self._translated
        return [Part("reasoning" if section == "reasoning" else "content", text), Part("call", step.function)]

    def _is_leftover(self, text: str) -> bool:
        """Whether the text that ends a reply is a header that has not ended, or a marker that closes nothing."""
        if self._form.channels:
            return text.startswith(("<|", "to="))
        return self._tags == GEMMA_TAGS and text == GEMMA_TAGS.closer

    def _translated(self) -> Iterable[Part]:
        """Hold a call that is not JSON back until it ends, and then give it as JSON.

        A value may hold the marker that ends a call. A text with many of them is read again only as it doubles.
        """
        tags = XML_TAGS.get(self._form.syntax)
        marker = tags.function_end if tags else self._form.closer
        may_end, length = marker in self._held, max(0, len(self._held) - len(marker) + 1)
        if self._is_whole or (may_end and self._unread <= 0):
            text = "".join([*self._body, self._held])
            if found := read_calls(self._form.syntax, text, self._schemas):
                calls, end = found
                self._held, self._body, self._unread, self._state = text[end:], [], 0, self._text
                return [part for name, own in calls for part in (Part("call", name), Part("arguments", own))]
            self._unread = len(text)
        self._body.append(self._held[:length])
        self._held, self._unread = self._held[length:], self._unread - length
        return ()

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
        self._state = self._head if form.listed else self._text if form.opener else self._ended
        return () if unnamed is None else [Part("call", found["name"]), Part("arguments", "".join(unnamed))]

    def _ended(self) -> Iterable[Part]:
        return ()
