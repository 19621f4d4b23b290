"""Converts between tokens and raw bytes in the middle of a text, where a piece may end inside a word or a character."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache

from foredraft.text.tokenizer import Tokenizer

_BROKEN_CHARACTERS = re.compile("([\udc80-\udcff]+)")  # how "surrogateescape" decodes bytes that are not UTF-8
_SHORT_BYTES, _REMEMBERED_PIECES = 64, 1 << 14


class Speller:
    """Drafting converts the same short pieces again and again, so the results are remembered."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.spell = cache(tokenizer.token_bytes)
        """The bytes that a token adds to a text. A special token adds none."""
        self._tokenize_short = lru_cache(_REMEMBERED_PIECES)(self._tokenize)
        # SentencePiece puts a space before a text. A piece is therefore encoded after a newline, which is then dropped.
        self._lead = "" if b"".join(map(self.spell, tokenizer.encode_reply("a"))) == b"a" else "\n"
        self._lead_tokens = len(tokenizer.encode_reply(self._lead))

    def tokenize(self, piece: bytes) -> tuple[int, ...]:
        """The tokens for bytes that follow a token boundary. Bytes that no token can spell are left out."""
        return (self._tokenize_short if len(piece) <= _SHORT_BYTES else self._tokenize)(piece)

    def tokenize_unfinished(self, piece: bytes) -> tuple[int, ...]:
        """The tokens for bytes that more text will follow.

        Many tokenizers split a run of newlines differently at the end of a text than before a word.
        """
        if piece.endswith(b"\n") and (tokens := self.tokenize(piece + b"a")) and self.spell(tokens[-1]) == b"a":
            return tokens[:-1]
        return self.tokenize(piece)

    def extensions(self, token: int) -> list[int]:
        """The longer tokens that begin with this one."""
        names, tokens = self._sorted_vocabulary
        name = self.tokenizer.token_name(token) or ""
        first = bisect_left(names, name) + 1
        return tokens[first : bisect_left(names, name + "\U0010ffff", first)] if name else []

    @cached_property
    def _sorted_vocabulary(self) -> tuple[list[str], list[int]]:
        vocabulary = self.tokenizer.vocabulary()
        names = sorted(vocabulary)
        return names, [vocabulary[name] for name in names]

    def _tokenize(self, piece: bytes) -> tuple[int, ...]:
        tokens: list[int] = []
        for index, part in enumerate(_BROKEN_CHARACTERS.split(piece.decode(errors="surrogateescape"))):
            if index % 2:
                tokens += self._tokenize_fragment(part.encode(errors="surrogateescape"))
            elif part:
                tokens += self.tokenizer.encode_reply(self._lead + part)[self._lead_tokens :]
        return tuple(tokens)

    def _tokenize_fragment(self, fragment: bytes) -> Iterator[int]:
        """The library takes only whole characters, so the bytes of a broken one get the longest tokens that fit."""
        start = 0
        while start < len(fragment):
            for end in range(min(len(fragment), start + 3), start, -1):
                if (token := self.tokenizer.fragment_token(fragment[start:end])) is not None:
                    yield token
                    break
            start = end
