"""The correspondence between two vocabularies, which passes through the bytes that their tokens spell."""

from collections.abc import Collection, Sequence

from foredraft.text.speller import Speller
from foredraft.text.tokenizer import Tokenizer


class Translator:
    def __init__(self, target: Tokenizer, drafter: Tokenizer, target_ends: Collection[int]) -> None:
        """`target_ends` are the tokens at which the target ends a reply."""
        self.target, self.drafter = Speller(target), Speller(drafter)
        self._target_ends = target_ends
        self._target_end = min(target_ends, default=None) if target.eos_token_id is None else target.eos_token_id

    def special_to_drafter(self, token: int) -> int | None:
        """The drafter's token for a special token of the target: its end of turn, one of the same name, or none."""
        drafter = self.drafter.tokenizer
        if token in self._target_ends:
            return drafter.eos_token_id
        same = drafter.token_id(self.target.tokenizer.token_name(token) or "")
        return None if same is None or drafter.is_text(same) else same

    def special_to_target(self, token: int) -> int | None:
        """The target's token for a special token of the drafter. Only the end of a turn is ever drafted."""
        return self._target_end if token == self.drafter.tokenizer.eos_token_id else None

    def extend(self, committed: int, path: tuple[int, ...], piece: bytes) -> tuple[int, ...]:
        """The target's tokens for a draft `path` with more bytes after it. `committed` is the token before the path.

        The path's own tokens may change: " sc" and "attering" can become one token.
        """
        target = self.target
        if self._starts_word(path[-1] if path else committed, piece):
            return path + target.tokenize(piece)
        text = (committed, *path)
        start = max((index + 1 for index, token in enumerate(text) if not target.spell(token)), default=0)
        tokens = text[:start] + target.tokenize(self.spell(text[start:]) + piece)
        return tokens[1:] if tokens[:1] == (committed,) else target.tokenize(self.spell(path) + piece)

    def would_merge(self, token: int, piece: bytes) -> bool:
        """Whether a target that meant to write these bytes next would probably have chosen a longer token than this."""
        if self._starts_word(token, piece) or piece.isspace():  # Spaces are split according to what comes after them.
            return False
        return self.target.tokenize(self.target.spell(token) + piece)[:1] != (token,)

    def _starts_word(self, token: int, piece: bytes) -> bool:
        """Whether a token boundary between the two is certain, so that nothing needs to be encoded again."""
        before = self.target.spell(token)
        return not (before and piece) or (piece[:1] == b" " and piece[1:2].isalpha() and not before[-1:].isspace())

    def spell(self, target_tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.target.spell, target_tokens))
