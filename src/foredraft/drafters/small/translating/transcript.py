"""One sequence's committed text, in the drafter's own tokens."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from foredraft.cache.table import PageTable
from foredraft.drafters.small.translating.translator import Translator
from foredraft.errors import ForedraftError
from foredraft.text.messages import ChatPrompt

_WORD_START = re.compile(rb" \S")
_LONGEST_TAIL, _KEPT_TAIL = 8, 3  # In a text without spaces, a tail of more tokens is cut back to this many.


class Transcript:
    """The text is held in two parts. `tokens` are settled, and `tail` is the last word, which later bytes may change.

    Only the tail is ever encoded again, so the cost of a step does not grow with the text.
    """

    def __init__(self, translator: Translator, prompt: Sequence[int], *, scope: bytes | None) -> None:
        self.tokens: list[int] = []
        self.tail = b""
        self.table = PageTable(scope=scope)
        """Its pages in the drafter's KV cache, which holds a prefix of `tokens`."""
        self._translator = translator
        self._translated = 0  # how many of the target's tokens have been read
        self._opening = True
        if isinstance(prompt, ChatPrompt):
            with suppress(ForedraftError):  # Without a template that takes these messages, the prompt goes as text.
                self.tokens = translator.drafter.tokenizer.encode_chat(prompt.messages)
                self._translated = len(prompt)

    def update(self, target_tokens: Sequence[int]) -> None:
        """Translate what has been added to the target's tokens since the last call."""
        translator, new = self._translator, target_tokens[self._translated :]
        self._translated += len(new)
        for is_text, group in groupby(new, lambda token: bool(translator.target.spell(token))):
            run = list(group)
            if is_text:
                self.tail += translator.target.spell(run[0], opening=self._opening) + translator.spell(run[1:])
                self._opening = False
            elif specials := [token for token in map(translator.special_to_drafter, run) if token is not None]:
                self.tokens += (*translator.drafter.tokenize(self.tail), *specials)
                self.tail, self._opening = b"", True
        if new:
            self._settle()

    def _settle(self) -> None:
        """Move the tail into `tokens` up to its last word, since no later byte can change how the rest is encoded."""
        drafter = self._translator.drafter
        tokens = drafter.tokenize(self.tail)
        pieces = [drafter.spell(token) for token in tokens[-_LONGEST_TAIL - 1 :]]
        words = [index for index in range(len(pieces)) if _WORD_START.match(b"".join(pieces[index : index + 2]))]
        kept = len(pieces) - words[-1] if words else len(pieces) if len(tokens) <= _LONGEST_TAIL else _KEPT_TAIL
        while not words and kept < len(pieces) and _continues_character(pieces[-kept]):
            kept += 1
        if not self.tokens:  # The model needs at least one settled token.
            kept = min(kept, len(tokens) - 1)
        if kept < len(tokens):
            self.tokens += tokens[: len(tokens) - kept]
            self.tail = b"".join(pieces[len(pieces) - kept :])


def _continues_character(piece: bytes) -> bool:
    return bool(piece) and 0x80 <= piece[0] < 0xC0
