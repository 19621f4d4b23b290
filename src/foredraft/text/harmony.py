"""Parses gpt-oss's replies, which are in OpenAI's harmony format.

A reply is a run of messages, each a header, <|message|>, a text and <|end|>. The header names the channel: analysis for
reasoning, and final or commentary for the user. A call is a message whose header also says to=functions.NAME.
"""

import re
from collections.abc import Iterable, Iterator

from foredraft.text.reply_formats import ReplyLayout
from foredraft.text.reply_parser import Part, ReplyParser

_HEADER_STARTS = ("<|channel|>", "<|start|>", "to=functions.")
_MESSAGE, _END = "<|message|>", "<|end|>"
_LONGEST_HEADER = 512


class HarmonyParser(ReplyParser):
    def __init__(self, layout: ReplyLayout) -> None:
        super().__init__(layout)
        self._openers = [_END]
        self._state = self._reasoning if layout.thinking == "begun" else self._start

    def finish(self) -> Iterator[Part]:
        """A header that has not ended is no part of the reply."""
        if self._state != self._start or not self._held.lstrip().startswith(_HEADER_STARTS):
            yield from super().finish()

    def _start(self) -> Iterable[Part]:
        """Read a header. Text that has none is content."""
        start = self._held.lstrip()
        header, found, _ = start[:_LONGEST_HEADER].partition(_MESSAGE)
        if found and header.startswith(_HEADER_STARTS):
            self._held, self._fresh, self._after_marker = start[len(header) + len(_MESSAGE) :], True, True
            name = re.search(r"to=functions\.([^\s<]+)", header)
            if name and name[1] in self._names:
                self._state = self._arguments
                return [Part("call", name[1])]
            self._state = self._reasoning if "<|channel|>analysis" in header else self._content
        elif len(start) >= _LONGEST_HEADER or not any(each.startswith(start[: len(each)]) for each in _HEADER_STARTS):
            self._state = self._content
        return ()

    def _reasoned(self) -> Iterable[Part]:
        self._state = self._start
        return ()

    _head = _reasoned  # The only marker in content is the end of its message.

    def _tail(self) -> Iterable[Part]:
        self._state = self._ended
        return ()


def reply_parser(layout: ReplyLayout) -> ReplyParser:
    return HarmonyParser(layout) if layout.format.channels else ReplyParser(layout)
