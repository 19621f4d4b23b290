"""Structured output: which tokens keep a reply inside a schema, pattern or grammar. llguidance does the parsing."""

import json
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from foredraft.errors import ForedraftError
from foredraft.params import StructuredOutputsParams
from foredraft.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

ANSWER = "@answer"
"""In the grammar of a whole reply, this rule stands for the request's structured output."""

# Given free whitespace, a small model can write nothing else until its tokens run out.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

COSTLY_SECONDS = 0.004
"""If token masks take longer than this, they are computed on another thread, and not for draft tokens."""


@dataclass
class _Shared:
    """What all the grammar states of one reply have in common."""

    tokenizer: Tokenizer
    vocab_size: int
    end_tokens: Collection[int]
    background: ThreadPoolExecutor
    seconds: float = 0.0
    """The moving average of the time that the reply's token masks have taken."""


class Grammar:
    """A state of a grammar's parser. It is immutable, so draft branches and threads share it without any rollback.

    A state caches its successors, so a token mask that was computed for drafting is reused for verification.
    """

    def __init__(self, shared: _Shared, matcher: "LLMatcher", token: int | None = None) -> None:
        """Make the state that `token` leads to from the matcher's state. The matcher is not changed."""
        self.error: ForedraftError | None = None
        """If llguidance has given up, the reason why no token is allowed."""
        self._shared = shared
        self._matcher, self._token = matcher, token
        self._allowed: NDArray[np.bool_] | None = None
        self._forced: int | None = None
        self._next: dict[int, Grammar] = {}
        self._lock = threading.Lock()

    @property
    def costly(self) -> bool:
        """True if this reply's token masks are too slow to compute inside a step."""
        return self._shared.seconds > COSTLY_SECONDS

    @property
    def ready(self) -> bool:
        """True if `allowed` will return without delaying the step."""
        return self._allowed is not None or not self.costly

    def allowed(self) -> NDArray[np.bool_]:
        """Return the mask bool[vocab_size] of the tokens that may come next. EOS may once the reply is complete."""
        with self._lock:
            if self._allowed is None:
                started = time.thread_time()
                self._allowed = self._mask()
                self._shared.seconds += (time.thread_time() - started - self._shared.seconds) / 4
            return self._allowed

    def forced(self) -> int | None:
        """Return the next token, if only one can come and it does not end the reply."""
        self.allowed()
        return self._forced

    def after(self, token: int) -> "Grammar":
        """Return the state after a token, which must be allowed."""
        self.allowed()
        return self._next.get(token) or self._next.setdefault(token, Grammar(self._shared, self._matcher, token))

    def follow(self, path: Sequence[int]) -> "Grammar | None":
        """Return the state after some draft tokens, or None if they break the grammar or its masks are too slow."""
        state = self
        for token in path:
            if self.costly or not state.allowed()[token]:
                return None
            state = state.after(token)
        return state

    def prepare(self) -> None:
        """Start a slow mask on another thread, so that other requests need not wait for it."""
        if not self.ready:
            self._shared.background.submit(self.allowed)

    def copy(self) -> "Grammar":
        """Return this state for another sample. Sharing it would keep all of its successors in memory."""
        self.allowed()
        return Grammar(replace(self._shared), self._matcher)

    def _mask(self) -> NDArray[np.bool_]:
        shared = self._shared
        matcher = self._matcher = self._matcher.deep_copy()
        if self._token is not None:
            matcher.consume_token(self._token)
        bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
        if matcher.is_error():
            self.error = _unusable(matcher.get_error())
            return np.zeros(shared.vocab_size, np.bool_)
        mask = np.unpackbits(bits, count=shared.vocab_size, bitorder="little").view(np.bool_)
        mask[shared.tokenizer.size :] = False  # Higher ids only pad the output head.
        if np.count_nonzero(mask) == 1 and (only := int(mask.argmax())) not in shared.end_tokens:
            self._forced = only
        return mask


class Grammars:
    """Compiles grammars for one model. llguidance's token table takes time and memory, so it is built on first use."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        background = ThreadPoolExecutor(1, "foredraft-grammar")
        self._shared = _Shared(tokenizer, vocab_size, sorted(eos_token_ids), background)
        self._table: LLTokenizer | None = None
        self._table_lock = threading.Lock()

    def start(self, params: StructuredOutputsParams | None, frame: str | None = None) -> Grammar:
        """Compile `params`, and return the state before a reply's first token.

        A `frame` is a Lark grammar for the whole reply, in which `params` describe only the part called ANSWER.
        """
        from llguidance import LLMatcher, LLParserLimits

        try:
            definition = _framed(frame, params) if frame else _definition(params)
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._token_table(), definition, log_level=0, limits=limits)
        except ValueError as error:
            raise _unusable(str(error)) from error
        grammar = Grammar(replace(self._shared), matcher)
        grammar.allowed()  # Some faults show only when the first mask is computed.
        if grammar.error:
            raise grammar.error
        return grammar

    def special_token(self, text: str) -> int | None:
        """Return the id of the token with this name, if a grammar can match it only by id and not by its text."""
        token = self._tokenizer.token_id(text)
        return token if token is not None and self._token_table().is_special_token(token) else None

    def _token_table(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not (ends := list(self._shared.end_tokens)):
            raise ForedraftError("structured output needs an end-of-text token; set eos_token_id in the model's config")
        with self._table_lock:
            if self._table is None:
                size = max(self._shared.vocab_size, self._tokenizer.size)
                self._table = LLTokenizer(self._tokenizer.to_json(), n_vocab=size, eos_token=ends)
            return self._table


def _definition(params: StructuredOutputsParams | None) -> str:
    from llguidance import LLMatcher, grammar_from

    assert params
    if params.regex is not None:
        return grammar_from("regex", params.regex)
    if params.choice is not None:
        return grammar_from("lark", "start: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in params.choice))
    if params.grammar is not None:
        return grammar_from("grammar", params.grammar)
    return LLMatcher.grammar_from_json_schema(str(params.json or '{"type": "object"}'), defaults=JSON_STYLE)


def _framed(frame: str, params: StructuredOutputsParams | None) -> str:
    parts = []
    if params:
        definition = _definition(params)
        match json.loads(definition) if definition.lstrip().startswith("{") else None:
            case {"grammars": [dict() as first, *rest]}:
                parts = [first | {"name": ANSWER[1:]}, *rest]
            case _:
                parts = [{"lark_grammar": definition, "name": ANSWER[1:]}]
    return json.dumps({"grammars": [{"lark_grammar": frame}, *parts]})


def _unusable(reason: str) -> ForedraftError:
    return ForedraftError(
        f"the structured output cannot be followed ({' '.join(reason.split()):.300}); correct or simplify it"
    )
