"""Finds markers and stop strings in a text that is still growing."""

from collections.abc import Sequence
from typing import NamedTuple

from foredraft.text.reply_formats import ReplyLayout, Tags

# Beside reasoning, stop strings spare the header of gpt-oss's answer, and its calls.
_HARMONY_PARTS = (Tags("<|channel|>final", "<|message|>"), Tags("<|channel|>commentary", ""), Tags("to=functions.", ""))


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
    """Where a reply stands among its parts. Stop strings end its answer, and not its reasoning or a tool call."""

    leading: tuple[Tags, ...] = ()
    """The parts that can only come before the answer."""
    anywhere: tuple[Tags, ...] = ()
    closer: str | None = None
    """The marker that ends the current part, or None in the answer."""
    answering: bool = True
    """False until it is clear that the answer has begun. White space before that belongs to no part."""

    @classmethod
    def of(cls, layout: ReplyLayout, stop: Sequence[str]) -> "StopScope":
        """A stop string that holds a part's own marker is meant for that part, so the part is then not exempt."""

        def exempt(tags: Tags) -> tuple[Tags, ...]:
            return () if any(tag and tag in text for tag in tags for text in stop) else (tags,)

        if layout.format.channels:
            thought = Tags(layout.tags.opener, "<|end|><|start|>assistant")
            closer = thought.closer if layout.thinking == "begun" else None
            return cls((thought, *_HARMONY_PARTS), (), closer, answering=bool(layout.written))
        reasoning = exempt(layout.tags) if layout.thinking != "never" else ()
        calls = exempt(Tags(layout.format.opener or "{", layout.format.closer)) if layout.callable else ()
        closer = layout.tags.closer if reasoning and layout.thinking == "begun" else None
        leading = (reasoning if layout.thinking == "may" else ()) + calls
        return cls(leading, calls if layout.format.opener else (), closer, answering=not (leading or closer))

    def read(self, text: str, stop: Sequence[str], too_early: int) -> tuple["StopScope", int, str | None]:
        """Read as much of the text as is certain. A stop string within its first `too_early` characters is ignored.

        Returns the scope after it, its length, and the stop string that follows it if there is one.
        """
        scope, done = self, 0
        while True:
            rest = text[done:]
            if scope.closer is not None:
                if not scope.closer or scope.closer not in rest:
                    return scope, done + safe_length(rest, [scope.closer] if scope.closer else []), None
                done += rest.index(scope.closer) + len(scope.closer)
                scope = scope._replace(closer=None, answering=False)
            elif not scope.answering:
                done, rest = len(text) - len(rest.lstrip()), rest.lstrip()
                if part := next((tags for tags in scope.leading if rest.startswith(tags.opener)), None):
                    scope, done = scope._entering(part), done + len(part.opener)
                elif not rest or any(tags.opener.startswith(rest) for tags in scope.leading):
                    return scope, done, None
                else:
                    scope = scope._replace(answering=True, leading=scope.anywhere)
            else:
                parts = {tags.opener: tags for tags in scope.anywhere}
                starts = [(rest.find(each, max(0, too_early - done - len(each) + 1)), each) for each in stop]
                starts += [(rest.find(opener), opener) for opener in parts]
                if not (found := [(start, marker) for start, marker in starts if start >= 0]):
                    return scope, done + safe_length(rest, [*parts, *stop]), None
                start, marker = min(found)
                if marker not in parts:
                    return scope, done + start, marker
                scope, done = scope._entering(parts[marker]), done + start + len(marker)

    def _entering(self, part: Tags) -> "StopScope":
        leading = tuple(tags for tags in self.leading if tags != part or tags in self.anywhere)
        return self._replace(closer=part.closer, leading=leading)
