"""Turns a reply's tokens into text as they arrive, and finds its stop strings."""

import codecs
import copy
from collections.abc import Collection, Sequence

from foredraft.text.tokenizer import Tokenizer

_MAX_INCOMPLETE_BYTES = 3


class TextStream:
    """The incremental detokenizer of one reply. The cost of a token does not depend on the length of the text.

    Two things are held back: the bytes of an incomplete character, and a suffix that may become a stop string.

    Args:
        context_ids: The tokens that the reply continues, which are none for a chat reply. If there are none, or the
            last is a special token, the reply starts a new text and has no SentencePiece space before its first word.
        stop: The stop strings.
        spelled: The special tokens whose names appear in the text. All others add nothing to it.
    """

    def __init__(
        self, tokenizer: Tokenizer, context_ids: Sequence[int], stop: Sequence[str], spelled: Collection[int] = ()
    ) -> None:
        self._spelled = spelled
        self._tokenizer = tokenizer
        self._stop = stop
        self._opening = not (context_ids and tokenizer.is_text(context_ids[-1]))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token_id in context_ids[-_MAX_INCOMPLETE_BYTES:]:  # A prompt given as ids may end inside a character.
            self._utf8.decode(tokenizer.token_bytes(token_id))
        self._released: list[str] = []
        self._taken = 0
        self._held = ""

    @property
    def released(self) -> str:
        """All the text that has become safe to show."""
        return "".join(self._released)

    @property
    def text(self) -> str:
        """The whole text so far, up to the stop string if there was one."""
        return self.released + self._held

    def fork(self) -> "TextStream":
        """Return a stream that continues independently. It leaves out the text that this one has released."""
        other = copy.copy(self)
        other._utf8, other._released, other._taken = copy.copy(self._utf8), [], 0
        return other

    def push(self, token_id: int, may_stop: bool = True) -> bool:
        """Add a token. Returns True if it completed a stop string, which ends the text."""
        if token_id not in self._spelled and not self._tokenizer.is_text(token_id):
            return False
        old_length = len(self._held)
        self._held += self._utf8.decode(self._tokenizer.spelling(token_id, opening=self._opening))
        self._opening = False
        if may_stop and (cut := self._find_stop(old_length)) is not None:
            self._held = self._held[:cut]
            self.finish()
            return True
        self._release(self._safe_length())
        return False

    def take(self) -> str:
        """Return the text that has become safe to show since the last call."""
        pieces = self._released[self._taken :]
        self._taken = len(self._released)
        return "".join(pieces)

    def finish(self) -> None:
        """Release a suffix that did not become a stop string. An incomplete character is dropped."""
        self._release(len(self._held))

    def _find_stop(self, old_length: int) -> int | None:
        """Return where the first stop string starts, among those that end in the newest text."""
        starts = (self._held.find(stop, max(0, old_length - len(stop) + 1)) for stop in self._stop)
        return min((start for start in starts if start >= 0), default=None)

    def _safe_length(self) -> int:
        """Return the length of the held text before any suffix that could grow into a stop string."""
        for start in range(len(self._held)):
            ending = self._held[start:]
            if any(len(stop) > len(ending) and stop.startswith(ending) for stop in self._stop):
                return start
        return len(self._held)

    def _release(self, length: int) -> None:
        self._released.append(self._held[:length])
        self._held = self._held[length:]
