"""Finds markers and stop strings in a text that is still growing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from foredraft.text.reply_formats import ReplyLayout
from foredraft.text.sections import Section, Sections, Step


def safe_length(text: str, markers: Sequence[str]) -> int:
    """Return the length of the text before any suffix that could grow into one of the markers."""
    safe = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), safe)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, safe)
        safe = safe if start < 0 else start
    return safe


class StopScope(NamedTuple):
    """Where a reply stands among its sections. Stop strings end its answer, and not its reasoning or a tool call."""

    sections: Sections | None = None
    """None if the whole reply is an answer."""
    section: Section = "answer"

    @classmethod
    def of(cls, layout: ReplyLayout, stop: Sequence[str]) -> "StopScope":
        """A stop string that holds a section's own marker is meant for that section, which is then not exempt."""

        def is_named(*markers: str) -> bool:
            return not layout.format.channels and any(each and each in text for each in markers for text in stop)

        if is_named(*layout.tags or ()):
            layout = replace(layout, tags=None, thinking="never")
        has_calls = bool(layout.callable) and not is_named(layout.format.opener or "{", layout.format.closer)
        sections = Sections(layout, has_calls=has_calls)
        is_answering = layout.written or not (layout.tags or has_calls)
        return cls(sections, "answer" if is_answering and layout.thinking != "begun" else sections.first)

    def read(self, text: str, stop: Sequence[str], too_early: int) -> tuple["StopScope", int, str | None]:
        """Read as much of the text as is certain. A stop string within its first `too_early` characters is ignored.

        Returns the scope after it, its length, and the stop string that follows it if there is one.
        """
        section, done = self.section, 0
        while True:
            rest = text[done:]
            step = self.sections.read(section, rest) if self.sections else Step(len(rest), len(rest), section)
            if section == "answer":
                starts = [(rest.find(each, max(0, too_early - done - len(each) + 1)), each) for each in stop]
                if found := [(start, each) for start, each in starts if 0 <= start < step.length]:
                    start, first = min(found)
                    return StopScope(self.sections, section), done + start, first
            if step.section == section and step.end == step.length:
                length = min(step.length, safe_length(rest, stop)) if section == "answer" else step.length
                return StopScope(self.sections, section), done + length, None
            # White space between a marker and the answer belongs to no section.
            section, done = step.section, done + (step.end or len(rest) - len(rest.lstrip()))
