"""Holds a reply's reasoning to `thinking_token_budget`, by allowing only its closing marker once that is spent.

Under SMC-SD each particle keeps within the budget. On a GPU, only the steps that could reach it run without a graph.
"""

import codecs
import re
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.text.reply_formats import REASONING_TAGS, ReplyLayout
from foredraft.text.sections import Section, Sections, is_reasoning
from foredraft.text.speller import Speller
from foredraft.text.tokenizer import Tokenizer

Mask = NDArray[np.bool_]

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_FOREGONE = re.compile(r"(<\|message\|>|thought)$")  # The model has decided to reason before this end of an opener.


def unparsed_layout(
    tokenizer: Tokenizer, prompt: Sequence[int], end_tokens: Collection[int], *, is_continued: bool
) -> ReplyLayout:
    """The layout of a reply that no one will parse. A text that is continued may have begun to reason already."""
    chat_format = tokenizer.chat_format()
    tags = chat_format.tags or REASONING_TAGS[0]
    start = max((place for place, token in enumerate(prompt) if token in end_tokens), default=0)
    _, opened, reasoning = tokenizer.decode(prompt[start:]).rpartition(tags.opener)
    has_begun = opened and (tags.closer not in reasoning if is_continued else not reasoning.strip())
    return ReplyLayout(thinking="begun" if has_begun else "may", tags=tags, format=chat_format.tool_format)


class _Rules:
    """What all the states of one request's budget have in common."""

    def __init__(self, tokens: int, layout: ReplyLayout, speller: Speller, vocab_size: int, has_calls: bool) -> None:
        assert layout.tags
        self.tokens, self.vocab_size = tokens, vocab_size
        self.sections = Sections(layout, has_calls=has_calls)
        self.follows_answer = bool(layout.callable)
        self._speller, self._markers = speller, [*layout.tags, *layout.format.markers]
        self.closer = self._steps(layout.tags.closer)
        """Each token of the marker that ends the reasoning, by the text of those before it."""
        self.opener = list(self._steps(_FOREGONE.sub("", layout.tags.opener)).items())[-1]
        """The same for the one token with which the model decides to reason."""

    def spell(self, token: int) -> bytes:
        """As in the reply's text, a special token adds nothing unless it is part of a marker."""
        spelling, is_text = self._speller.tokenizer.spelled(token)
        return spelling if is_text or any(spelling.decode() in marker for marker in self._markers) else b""

    def _steps(self, marker: str) -> dict[str, int]:
        tokens = self._speller.tokenize(marker.encode())
        before = accumulate((self.spell(token).decode() for token in tokens), initial="")
        return dict(zip(before, tokens, strict=False))


class ThinkingBudget(NamedTuple):
    """The state before a token. It is immutable, so draft branches share it, as they do a grammar's."""

    rules: _Rules
    section: Section
    spent: int = 0
    """How many tokens the model has written while it was reasoning."""
    held: str = ""
    """The end of the text, which may yet become a marker."""
    unfinished: bytes = b""
    """The bytes of a character that has not ended."""

    @classmethod
    def start(
        cls, tokens: int, layout: ReplyLayout, speller: Speller, vocab_size: int, *, has_calls: bool
    ) -> "ThinkingBudget | None":
        """Return None if the reply cannot reason. With `has_calls`, a call that begins in the reasoning ends it."""
        if not layout.tags or (layout.written and layout.thinking != "begun"):
            return None
        rules = _Rules(tokens, layout, speller, vocab_size, has_calls)
        return cls(rules, rules.sections.first)

    def after(self, tokens: Sequence[int]) -> "ThinkingBudget | None":
        """Return None once the reasoning is over. Only a reply with tools goes back to it after some of its answer."""
        state: ThinkingBudget | None = self
        for token in tokens:
            state = state and state._next(token)
        return state

    def may_bind(self, depth: int) -> bool:
        """Whether it could rule out a token after up to so many more."""
        return self.spent + depth >= self.rules.tokens

    def narrow(self, allowed: Mask | None) -> Mask | None:
        """Return what is left of the tokens that a grammar allows, where None is all of them. The grammar has priority.

        A character is finished before the reasoning is closed, and the reasoning cannot then be opened again.
        """
        rules = self.rules
        if self.spent < rules.tokens or (self.unfinished and self.spent < rules.tokens + _LONGEST_CHARACTER - 1):
            return allowed
        if is_reasoning(self.section):
            mask = np.zeros(rules.vocab_size, np.bool_)
            mask[rules.closer[max(filter(self.held.endswith, rules.closer), key=len)]] = True
        elif self.spent and self.section in ("start", "reasoned") and self.held.endswith(rules.opener[0]):
            mask = np.ones(rules.vocab_size, np.bool_)
            mask[rules.opener[1]] = False
        else:
            return allowed
        mask &= True if allowed is None else allowed
        return mask if mask.any() else allowed

    def _next(self, token: int) -> "ThinkingBudget | None":
        rules, section = self.rules, self.section
        data = self.unfinished + rules.spell(token)
        text, length = codecs.utf_8_decode(data, "replace")
        held = self.held + text
        while (step := rules.sections.read(section, held)).end or step.section != section:
            section, held = step.section, held[step.end :]
        if section == "call" or (section == "answer" and not rules.follows_answer):
            return None
        return ThinkingBudget(rules, section, self.spent + is_reasoning(self.section), held, data[length:])
