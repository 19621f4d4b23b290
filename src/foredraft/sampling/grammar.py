"""Structured output: which tokens keep a reply inside a schema, pattern or grammar. llguidance does the parsing."""

import json
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from foredraft.errors import ForedraftError
from foredraft.params import StructuredOutputsParams
from foredraft.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammar:
    """One reply's place in its grammar. It never rolls back: a continuation that may not last gets a fork."""

    def __init__(self, matcher: "LLMatcher", decodable: int, vocab_size: int) -> None:
        self._matcher = matcher
        self._decodable = decodable
        self._vocab_size = vocab_size

    def allowed(self) -> NDArray[np.bool_]:
        """Which tokens may come next, as bool[vocab_size]. End-of-text tokens may, once the reply is complete."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._decodable :] = False
        return mask

    def advance(self, token_id: int) -> None:
        """Move past a token that was allowed."""
        self._matcher.consume_token(token_id)
        self._check()

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._decodable, self._vocab_size)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())


class Grammars:
    """Starts grammars for one model. Its token table takes time and memory, so it is built on first use."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(eos_token_ids)
        self._table: LLTokenizer | None = None
        self._table_lock = threading.Lock()

    def start(self, params: StructuredOutputsParams) -> Grammar:
        """Compile `params`, and return the state before a reply's first token."""
        from llguidance import LLMatcher, LLParserLimits

        if not self._eos_token_ids:
            raise ForedraftError("structured output needs an end-of-text token; set eos_token_id in the model's config")
        try:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._token_table(), _definition(params), log_level=0, limits=limits)
        except ValueError as error:
            raise _unusable(str(error)) from error
        grammar = Grammar(matcher, self._tokenizer.size, self._vocab_size)
        grammar.allowed()  # Some faults show only when the first mask is computed.
        return grammar

    def _token_table(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._table_lock:
            if self._table is None:
                size = max(self._vocab_size, self._tokenizer.size)
                self._table = LLTokenizer(self._tokenizer.to_json(), n_vocab=size, eos_token=self._eos_token_ids)
            return self._table


def _definition(params: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, grammar_from

    if params.regex is not None:
        return grammar_from("regex", params.regex)
    if params.choice is not None:
        return grammar_from("lark", "start: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in params.choice))
    if params.grammar is not None:
        return grammar_from("grammar", params.grammar)
    # Given free whitespace, a small model can write nothing else until its tokens run out.
    return LLMatcher.grammar_from_json_schema(
        str(params.json or '{"type": "object"}'),
        defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    )


def _unusable(reason: str) -> ForedraftError:
    return ForedraftError(
        f"the structured output cannot be followed ({' '.join(reason.split()):.300}); correct or simplify it"
    )
