"""Structured output: which tokens keep a reply inside a schema, pattern or grammar. llguidance does the parsing."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from foredraft.errors import ForedraftError
from foredraft.sampling.structured.spec import unusable

if TYPE_CHECKING:
    from llguidance import LLMatcher

COSTLY_SECONDS = 0.004
"""If token masks take longer than this, they are computed on another thread, and not for draft tokens."""


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """What all the grammars of one model have in common."""

    size: int
    """The size of the output head."""
    tokens: int
    """The size of the tokenizer. Higher ids only pad the output head."""
    end_tokens: Collection[int]
    spellings: Mapping[int, list[int]]
    """Ordinary tokens for the text of each added token, such as `<code>`, that llguidance takes for a special one."""
    background: ThreadPoolExecutor


@dataclass
class _Cost:
    seconds: float = 0.0
    """The moving average of the time that one reply's token masks have taken."""


class Grammar:
    """A state of a grammar's parser. It is immutable, so draft branches and threads share it without any rollback.

    A state caches its successors, so a token mask that was computed for drafting is reused for verification.
    """

    def __init__(
        self, vocabulary: Vocabulary, matcher: "LLMatcher", tokens: Sequence[int] = (), cost: _Cost | None = None
    ) -> None:
        """Make the state that `tokens` lead to from the matcher's state. The matcher is not changed."""
        self.error: ForedraftError | None = None
        """If llguidance has given up, the reason why no token is allowed."""
        self._vocabulary = vocabulary
        self._cost = cost or _Cost()
        self._matcher, self._tokens = matcher, tokens
        self._spelled: dict[int, list[int]] = {}  # These tokens are allowed here only as their spellings.
        self._allowed: NDArray[np.bool_] | None = None
        self._forced: int | None = None
        self._next: dict[int, Grammar] = {}
        self._lock = threading.Lock()

    @property
    def costly(self) -> bool:
        """True if this reply's token masks are too slow to compute inside a step."""
        return self._cost.seconds > COSTLY_SECONDS

    @property
    def ready(self) -> bool:
        """True if `allowed` will return without delaying the step."""
        return self._allowed is not None or not self.costly

    def allowed(self) -> NDArray[np.bool_]:
        """Return the mask bool[vocab_size] of the tokens that may come next. EOS may once the reply is complete."""
        if self._allowed is not None:  # Callers share a grammar's first state, and must not have to take its lock.
            return self._allowed
        with self._lock:
            if self._allowed is None:
                started = time.thread_time()
                self._allowed = self._mask()
                self._cost.seconds += (time.thread_time() - started - self._cost.seconds) / 4
            return self._allowed

    def forced(self) -> int | None:
        """Return the next token, if only one can come and it does not end the reply."""
        self.allowed()
        return self._forced

    def after(self, token: int) -> "Grammar":
        """Return the state after a token, which must be allowed."""
        self.allowed()
        if token not in self._next:
            tokens = self._spelled.get(token, [token])
            self._next.setdefault(token, Grammar(self._vocabulary, self._matcher, tokens, self._cost))
        return self._next[token]

    def skip(self, tokens: Sequence[int]) -> "Grammar | None":
        """Return the state after many tokens without computing their masks, or None if they break the grammar."""
        self.allowed()
        state = Grammar(self._vocabulary, self._matcher, tokens)
        state.allowed()
        return None if state.error else state

    def follow(self, path: Sequence[int], *, however_costly: bool = False) -> "Grammar | None":
        """Return the state after some draft tokens, or None if they break the grammar or its masks are too slow."""
        state = self
        for token in path:
            if (self.costly and not however_costly) or not state.allowed()[token]:
                return None
            state = state.after(token)
        return state

    def prepare(self) -> None:
        """Start a slow mask on another thread, so that other requests need not wait for it."""
        if not self.ready:
            self._vocabulary.background.submit(self.allowed)

    def copy(self) -> "Grammar":
        """Return this state for another sample. Sharing it would keep all of its successors in memory."""
        allowed = self.allowed()
        other = Grammar(self._vocabulary, self._matcher, cost=_Cost(self._cost.seconds))
        other._allowed, other._forced, other._spelled = allowed, self._forced, self._spelled
        return other

    def _mask(self) -> NDArray[np.bool_]:
        vocabulary = self._vocabulary
        matcher = self._matcher = self._matcher.deep_copy()
        matcher.consume_tokens(list(self._tokens))
        bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        if matcher.is_error():
            self.error = unusable(matcher.get_error())
            return np.zeros(vocabulary.size, np.bool_)
        mask = np.unpackbits(bits, count=vocabulary.size, bitorder="little").view(np.bool_)
        mask[vocabulary.tokens :] = False
        for token, spelling in vocabulary.spellings.items():
            if not mask[token] and mask[spelling[0]] and matcher.validate_tokens(spelling) == len(spelling):
                mask[token], self._spelled[token] = True, spelling
        if np.count_nonzero(mask) == 1 and (only := int(mask.argmax())) not in vocabulary.end_tokens:
            self._forced = only
        return mask
