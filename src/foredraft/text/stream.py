"""Turns a reply's tokens into text as they arrive, and finds its stop strings."""

import codecs
import copy
from collections.abc import Mapping, Sequence

from foredraft.text.markers import StopScope, safe_length
from foredraft.text.reply_formats import ReplyLayout
from foredraft.text.tokenizer import Tokenizer

_MAX_INCOMPLETE_BYTES = 3


class TextStream:
    """The incremental detokenizer of one reply. The cost of a token does not depend on the length of the text.

    Two things are held back: the bytes of an incomplete character, and a suffix that may become a stop string.

    Args:
        context_ids: The tokens that the reply continues, which are none for a chat reply. If there are none, or the
            last is a special token, the reply starts a new text and has no SentencePiece space before its first word.
        stop: The stop strings.
        layout: The parts of a chat reply, if it is to be parsed. Stop strings then apply only to its answer.
        rewrites: Markers, each with the text that takes its place.

    A special token adds nothing to the text, unless a stop string or one of those markers names it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context_ids: Sequence[int],
        stop: Sequence[str],
        layout: ReplyLayout | None = None,
        rewrites: Mapping[str, str] | None = None,
    ) -> None:
        self.stop_reason: str | None = None
        """The stop string that ended the text, if one did."""
        self._named = [*stop, *(layout.markers() if layout else ()), *(rewrites or ())]
        self._rewrites = rewrites or {}
        self._unrewritten = ""  # This may be the start of a marker that is to be rewritten.
        self._scope = StopScope.of(layout, stop) if layout and stop else StopScope()
        self._too_early = 0  # No stop string counts that lies within this many of the held characters.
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
        spelling, is_text = self._tokenizer.spelled(token_id)
        if not (is_text or self._is_named(spelling)):
            return False
        if self._opening:
            spelling, self._opening = self._tokenizer.spelling(token_id, opening=True), False
        self._held += self._rewritten(self._utf8.decode(spelling))
        self._too_early = self._too_early if may_stop else len(self._held)
        self._scope, length, self.stop_reason = self._scope.read(self._held, self._stop, self._too_early)
        self._release(length)
        if self.stop_reason is not None:
            self._held = ""
        return self.stop_reason is not None

    @property
    def can_stop(self) -> bool:
        return bool(self._stop)

    def push_all(self, token_ids: Sequence[int]) -> str:
        """Add tokens to a stream that cannot stop, and `take` the text."""
        if self._opening or self._rewrites:
            for token_id in token_ids:
                self.push(token_id)
            return self.take()
        pairs = map(self._tokenizer.spelled, token_ids)
        text = self._utf8.decode(b"".join([each for each, is_text in pairs if is_text or self._is_named(each)]))
        self._released.append(text)
        self._taken += 1
        return text

    def take(self) -> str:
        """Return the text that has become safe to show since the last call."""
        pieces = self._released[self._taken :]
        self._taken = len(self._released)
        return "".join(pieces)

    def finish(self) -> None:
        """Release a suffix that did not become a stop string. An incomplete character is dropped."""
        if self.stop_reason is None and not self._unrewritten.startswith("<|"):  # Half a marker is dropped too.
            self._held += self._unrewritten
        self._unrewritten = ""
        self._release(len(self._held))

    def _is_named(self, special: bytes) -> bool:
        return bool(special and self._named) and any(special.decode() in each for each in self._named)

    def _rewritten(self, more: str) -> str:
        if not self._rewrites:
            return more
        text = self._unrewritten + more
        for marker, shown in self._rewrites.items():
            text = text.replace(marker, shown)
        length = safe_length(text, list(self._rewrites))
        self._unrewritten = text[length:]
        return text[:length]

    def _release(self, length: int) -> None:
        self._released.append(self._held[:length])
        self._held, self._too_early = self._held[length:], max(0, self._too_early - length)
