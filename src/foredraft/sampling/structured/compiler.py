"""Compiles the grammars of one model: each one once for each caller, and only after another process has survived it."""

import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from foredraft.errors import ForedraftError
from foredraft.sampling.grammar import Grammar, Vocabulary
from foredraft.sampling.structured.spec import GrammarSpec, Trial, unusable
from foredraft.sampling.structured.vetter import Vetter
from foredraft.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_GRAMMAR_BYTES = 1 << 21
DEFAULT_SECONDS = 10.0

# The cache holds this many grammars. A grammar's memory grows with its time to compile, so their sum is bounded too.
_CACHED_GRAMMARS, _CACHED_SECONDS = 64, 2.0
_MOST_SPELLED_TOKENS = 64


class _Compiled(NamedTuple):
    start: Grammar
    seconds: float


@dataclass
class _Entry:
    """Whoever holds the lock compiles the grammar. If that thread fails or is interrupted, the next one tries."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    compiled: _Compiled | None = None


class Grammars:
    """Threads may share it. llguidance's token table takes time and memory, so it is built on first use."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = sorted(eos_token_ids)
        self._vetter = Vetter()
        self._table: LLTokenizer | None = None
        self._table_lock, self._cache_lock = threading.Lock(), threading.Lock()
        self._cache: dict[tuple[bytes | None, str], _Entry] = {}  # The least recently used comes first.

    def start(self, spec: GrammarSpec, seconds: float = DEFAULT_SECONDS, scope: bytes | None = b"") -> Grammar:
        """Return the state before a reply's first token. Compiling may take `seconds` of processor time.

        A quick start shows that a grammar has been used before, so it is kept only for its `scope`, if it has one.
        """
        if len(text := spec.to_json()) > MAX_GRAMMAR_BYTES:
            raise unusable(f"with any tools it has more than {MAX_GRAMMAR_BYTES} bytes")
        if scope is None:
            return self._compile(spec, seconds).start
        with self._cache_lock:
            entry = self._cache[scope, text] = self._cache.pop((scope, text), _Entry())
        with entry.lock:
            if entry.compiled is None:
                try:
                    entry.compiled = self._compile(spec, seconds)
                finally:
                    self._evict((scope, text), entry)
        return entry.compiled.start.copy()

    def warm_up(self) -> None:
        """Build the token table now. That holds the GIL for a second or two, which would stall other requests."""
        with suppress(ForedraftError):  # The first grammar will report it.
            self._token_table()

    def close(self) -> None:
        """End the process that is kept for the next new grammar."""
        self._vetter.close()

    def is_compiled(self, spec: GrammarSpec, scope: bytes | None = b"") -> bool:
        """Return True if `start` would return at once."""
        entry = self._cache.get((scope, spec.to_json()))
        return bool(entry and entry.compiled)

    def special_token(self, text: str) -> int | None:
        """Return the id of the token with this name, if a grammar can match it only by id and not by its text."""
        token = self._tokenizer.token_id(text)
        return token if token is not None and self._token_table().is_special_token(token) else None

    def after_text(self, grammar: Grammar, text: str) -> Grammar | None:
        """Return the state after some text that the reply already has, or None if the grammar does not allow it."""
        return grammar.skip(self._token_table().tokenize_str(text, parse_special=True))

    def _compile(self, spec: GrammarSpec, seconds: float) -> _Compiled:
        from llguidance import LLMatcher, LLParserLimits

        table = self._token_table()
        names = [name for token, name in self._tokenizer.added_tokens().items() if table.is_special_token(token)]
        trial = Trial(spec=spec.to_json(), seconds=seconds, special_tokens=names, vocab_size=table.vocab_size)
        definition, taken = self._vetter.vet(trial)
        matcher = LLMatcher(table, definition, log_level=0, limits=LLParserLimits(**spec.parser_limits()))
        grammar = Grammar(self._with_markers(spec.markers), matcher)
        grammar.allowed()  # Some faults show only when the first mask is computed.
        if grammar.error:
            raise grammar.error
        return _Compiled(grammar, taken)

    def _with_markers(self, markers: Collection[str]) -> Vocabulary:
        table = self._token_table()
        spellings = {
            token: table.greedy_tokenize(name)
            for token, name in self._tokenizer.added_tokens().items()
            if table.is_special_token(token) and any(name in marker for marker in markers)
            if token < self._vocab_size and token not in self._end_tokens
        }
        return replace(self._vocabulary, spellings={**self._vocabulary.spellings, **spellings})

    def _evict(self, newest: tuple[bytes | None, str], entry: _Entry) -> None:
        """Keep the newest entry only if it has compiled, and drop the oldest beyond the limits."""
        with self._cache_lock:
            self._cache.pop(newest, None)
            if entry.compiled:
                self._cache[newest] = entry
            seconds = {key: each.compiled.seconds for key, each in self._cache.items() if each.compiled}
            for key in list(seconds)[:-1]:
                if len(seconds) > _CACHED_GRAMMARS or sum(seconds.values()) > _CACHED_SECONDS:
                    del seconds[key], self._cache[key]

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        table, tokenizer = self._token_table(), self._tokenizer
        textual = [
            (token, name)
            for token, name in tokenizer.added_tokens().items()
            if table.is_special_token(token) and tokenizer.is_text(token) and token < self._vocab_size
        ]
        # A vocabulary that has many of these numbers them as spare ones, which no model writes.
        used = [(token, name) for token, name in textual if not any(map(str.isdigit, name[-3:]))] or textual
        return Vocabulary(
            size=self._vocab_size,
            tokens=tokenizer.size,
            end_tokens=self._end_tokens,
            spellings={token: table.greedy_tokenize(name) for token, name in used[:_MOST_SPELLED_TOKENS]},
            background=ThreadPoolExecutor(1, "foredraft-grammar"),
        )

    def _token_table(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not self._end_tokens:
            raise ForedraftError("structured output needs an end-of-text token; set eos_token_id in the model's config")
        with self._table_lock:
            if self._table is None:
                size = max(self._vocab_size, self._tokenizer.size)
                try:
                    self._table = LLTokenizer(self._tokenizer.to_json(), n_vocab=size, eos_token=self._end_tokens)
                except ValueError as error:
                    raise unusable(f"llguidance cannot read the model's tokenizer: {error}") from error
            return self._table
