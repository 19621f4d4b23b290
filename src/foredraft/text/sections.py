"""Finds where a chat reply passes between its reasoning, its answer and its calls, while the reply is still growing.

The parser, the stop strings and the reasoning budget all follow these boundaries. A marker that is not followed by
what it announces is no boundary, so an answer can mention it.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from foredraft.text.reply_formats import GEMMA_TAGS, ReplyLayout, any_of

Section = Literal["start", "reasoning start", "reasoning", "reasoned", "answer start", "answer", "call", "called"]
"""Only "reasoning", "answer" and "call" hold text. The others lie between markers, and hold only white space."""

_TEXT_AFTER: dict[Section, Section] = {
    "start": "answer",
    "reasoning start": "reasoning",
    "reasoned": "answer",
    "answer start": "answer",
    "called": "answer",
}
_HEADER_PART = r"(?:[^<]|<\|channel\|>|<\|constrain\|>){0,256}"
_HEADER = rf"(?:(?:<\|start\|>|<\|channel\|>|to=){_HEADER_PART})?<\|message\|>"
_THOUGHT_HEADER = re.compile(r"<\|channel\|>analysis|to=self<")
_CALL_HEADER = re.compile(r"to=functions\.([^\s<]+)")


class _Boundary(NamedTuple):
    marker: str
    """A pattern for the text that belongs to neither section."""
    section: Section | None
    """The section that follows, or None if the marker is a message's header, which tells."""
    followed_by: str = ""


class Step(NamedTuple):
    """What is certain about the start of a text. If `end` is 0 and the section is the same, nothing is."""

    length: int
    """How many characters belong to the current section."""
    end: int
    """Where the rest begins, after any marker."""
    section: Section
    function: str = ""
    """The function that a call's header names."""


class Sections:
    """The boundaries of one layout. It holds no state, so draft branches and particles share it."""

    def __init__(self, layout: ReplyLayout, *, has_calls: bool) -> None:
        import regex  # Unlike `re`, it tells whether a text could still grow into a match.

        self.first: Section = "start"
        if layout.thinking == "begun":
            self.first = "reasoning start"
        elif layout.thinking == "never":
            self.first = "reasoned"
        self._has_header_calls = has_calls and not layout.format.opener
        self._boundaries = _boundaries(layout, has_calls)
        self._patterns = {
            section: regex.compile("|".join(f"({each.marker}){each.followed_by}" for each in own) or "(?!)")
            for section, own in self._boundaries.items()
        }

    def can_end(self, section: Section) -> bool:
        return bool(self._boundaries[section])

    def read(self, section: Section, text: str, *, is_whole: bool = False) -> Step:
        """Read up to the next boundary, or up to what may become one if the text is not yet whole."""
        pattern, is_partial = self._patterns[section], not is_whole and self.can_end(section)
        if following := _TEXT_AFTER.get(section):
            if not ((rest := text.lstrip()) or is_whole):
                return Step(0, 0, section)
            if not (found := pattern.match(text, len(text) - len(rest), partial=is_partial)):
                return Step(0, 0, following)
        elif not (found := pattern.search(text, partial=is_partial)):
            return Step(len(text), len(text), section)
        length = 0 if following else found.start()
        if found.partial:
            return Step(length, length, section)
        end, marker = found.end(found.lastindex), found[found.lastindex]
        if after := self._boundaries[section][found.lastindex - 1].section:
            return Step(length, end, after)
        if self._has_header_calls and (call := _CALL_HEADER.search(marker)):
            return Step(length, end, "call", call[1])
        return Step(length, end, "reasoning start" if _THOUGHT_HEADER.search(marker) else "answer start")


def is_reasoning(section: Section) -> bool:
    return section in ("reasoning start", "reasoning")


def _boundaries(layout: ReplyLayout, has_calls: bool) -> dict[Section, Sequence[_Boundary]]:
    form, tags, names = layout.format, layout.tags, [function.name for function in layout.callable]
    signs = form.call_signs(names) if has_calls else {}
    calls = [_Boundary(re.escape(marker), "call", f"(?:{sign})") for marker, sign in signs.items()]
    opens = [_Boundary(re.escape(tags.opener), "reasoning start")] if tags else []
    closes = [_Boundary(re.escape(tags.closer), "reasoned")] if tags else []
    starts, interruptions = opens, list[_Boundary]()
    if form.channels:
        starts, opens = [_Boundary(_HEADER, None)], []
        interruptions = [_Boundary(re.escape(form.channels.closer), "start", r"(?:<\|start\|>|<\|channel\|>)")]
    elif tags == GEMMA_TAGS:  # Gemma 4 repeats its markers, and may think again in the middle of an answer.
        starts = [_Boundary(rf"(?:<\|channel>)*{re.escape(tags.opener)}", "reasoning start")]
        interruptions = [opens[0]._replace(followed_by=r"\n"), closes[0]._replace(followed_by=r"\s{0,8}<\|")]
    if names and has_calls and not (form.opener or form.channels):
        starts = [*starts, _Boundary("", "call", form.head(any_of(names)))]
    leftovers = [re.escape(text) for text in (form.closer, tags and tags.closer) if text]
    return {
        "start": starts,
        "reasoning start": opens,  # Qwen3.5 may open the reasoning that its prompt has opened already.
        "reasoning": closes + calls,
        "reasoned": starts + closes,  # After a tool's result, SmolLM3 often closes its reasoning twice.
        "answer start": [],
        "answer": calls + interruptions,
        "call": [],
        "called": [_Boundary(marker, "called") for marker in leftovers + [_HEADER] * bool(form.channels)],
    }
