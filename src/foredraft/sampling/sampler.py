"""Turns one sequence's logits into tokens. The target model and its drafters use the same sampler."""

import hashlib
import struct
from collections.abc import Collection, Mapping, Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from foredraft.errors import ForedraftError
from foredraft.ops.arrays import Floats
from foredraft.ops.noise import gumbel_noise
from foredraft.ops.protocol import Backend, Ranking
from foredraft.params import SamplingParams
from foredraft.results import TokenLogprobs
from foredraft.sampling.distribution import Distribution
from foredraft.sampling.edits import Edits
from foredraft.sampling.filters import softmax, token_logprobs, truncate
from foredraft.sampling.grammar import Grammar
from foredraft.sampling.thinking_budget import ThinkingBudget

# Outside this range, float32 cannot tell sampling from a greedy choice, or from a uniform one.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-6, 1e9

_NO_TOKEN = (
    "No token can come next: the model's logits are NaN, or the settings rule out every token; check the weights, "
    "min_tokens and stop_token_ids."
)


def is_greedy(params: SamplingParams) -> bool:
    return (params.temperature or 0.0) < _MIN_TEMPERATURE


def _as_arrays(biases: Mapping[int, float]) -> tuple[NDArray[np.intp], NDArray[np.float64]] | None:
    """The tokens and their biases, so that no row has to convert a long dict."""
    return (np.fromiter(biases, np.intp), np.fromiter(biases.values(), np.float64)) if biases else None


class Sampler:
    """A token is argmax(logits + temperature * noise), with Gumbel noise keyed by seed, sample index and position.

    No state advances with a draw, so the text cannot depend on how many draft tokens were tried, and a drafter that
    adds the same noise can predict the draw (Daliri, Musco and Suresh, arXiv 2408.07978).
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        *,
        seed: int,
        index: int,
        stop_tokens: Collection[int],
        grammar: Grammar | None,
        backend: Backend,
        thinking_budget: ThinkingBudget | None = None,
        suppressed: Collection[int] = (),
    ) -> None:
        """`suppressed` holds the tokens that the model's own settings rule out."""
        self.temperature = 0.0 if is_greedy(params) else min(params.temperature or 0.0, _MAX_TEMPERATURE)
        self.params = params
        self._stream = hashlib.blake2b(f"{seed:x} {index} ".encode(), digest_size=8)
        self._stop_tokens = list(stop_tokens)
        self.grammar = grammar
        """The state of the request's grammar before the next token, if it has a grammar."""
        self._thinking_budget = thinking_budget
        self._lag = params.smc.max_lag if params.smc and params.smc.guard == 0 else 0  # Particles run so far ahead.
        biases = {**(params.logit_bias or {}), **dict.fromkeys(suppressed, -np.inf)}
        self._biases = _as_arrays(biases)
        self._guess_biases = _as_arrays(params.logit_bias or {}) if suppressed else self._biases
        self._gumbel_top_k = backend.gumbel_top_k
        self._truncation = params.min_p or 0.0, params.top_k or 0, params.top_p or 1.0
        self._position = len(prompt)  # This is the position of the next token.
        self._first_stop = len(prompt) + params.min_tokens
        self._repetition_penalty = params.repetition_penalty or 1.0
        self._penalised = bool(self._repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty)
        self.edits_guesses = bool(self._penalised or params.logit_bias or params.min_tokens)
        """Whether `edits` is worth applying to a draft model's logits, which it is not for suppressed tokens alone."""
        self.is_argmax = not (self.temperature or self.edits_guesses or grammar)
        """True if `guess` takes the highest logits as they are. It may then be given part of the vocabulary."""
        self.edits = Edits(
            prompt if self._repetition_penalty != 1 else (), biases, stop_tokens if params.min_tokens else ()
        )
        min_p, top_k, top_p = self._truncation if self.temperature else (0, 0, 1)
        penalties = self._repetition_penalty, params.frequency_penalty, params.presence_penalty
        wanted = -1 if params.logprobs is None else params.logprobs
        self.settings = struct.pack("8f", self.temperature, min_p, min(top_k, 2**24), top_p, *penalties, wanted)
        """The fields of `device.Settings` as float32, ready to be joined with those of other requests."""
        self._keys = b""

    @property
    def tokens_before_stop(self) -> int:
        """How many more tokens `min_tokens` asks for, if this is positive."""
        return self._first_stop - self._position

    def keys(self, count: int) -> bytes:
        """The noise keys of the next `count` positions, as big-endian 64-bit integers. Each is hashed only once."""
        if not self.temperature:
            return bytes(8 * count)
        while len(self._keys) < 8 * count:
            self._keys += self._digest("token", self._position + len(self._keys) // 8)
        return self._keys[: 8 * count]

    def is_constrained(self, depth: int) -> bool:
        """Whether `constraints` may give a mask for a path of up to `depth` tokens beyond any particles' own."""
        return bool(self.grammar or (self._thinking_budget and self._thinking_budget.may_bind(self._lag + depth)))

    def constraints(self, path: Sequence[int], *, however_costly: bool = True) -> tuple[NDArray[np.bool_] | None, bool]:
        """The tokens that the grammar and the budget allow after `path`, if not all, and if it is too early to stop."""
        too_early, budget = len(path) < self.tokens_before_stop, self._thinking_budget
        state = self.grammar and self.grammar.follow(path, however_costly=however_costly)
        allowed = state.allowed() if state else None
        if budget and budget.may_bind(len(path)) and (budget := budget.after(path)):
            allowed = budget.narrow(allowed)
        if allowed is None:
            return None, too_early
        # If the grammar allows nothing but stop tokens, the reply ends in spite of min_tokens.
        return allowed, too_early and allowed.sum() > allowed[self._stop_tokens].sum()

    def dead_end(self) -> ForedraftError:
        """Return the error to raise when no token can come next."""
        return (self.grammar and self.grammar.error) or ForedraftError(_NO_TOKEN)

    def guess(self, logits: Floats, path: Sequence[int], count: int, inverse_temperature: float = 1.0) -> Ranking:
        """Return the `count` tokens likeliest to be sampled after the draft tokens in `path`, and their probabilities.

        The probabilities are a softmax over the noisy logits times `inverse_temperature`.
        """
        key = self._noise_key(path)
        logits = logits if self.is_argmax else self._process(logits, path, is_guess=True)
        return self._gumbel_top_k(logits, self.temperature, key, count, inverse_temperature)

    def guess_among(
        self, tokens: list[int], logits: Floats, vocab_size: int, path: Sequence[int], inverse_temperature: float
    ) -> list[float]:
        """Return the probabilities that `guess` would give a few tokens with these logits, if there were no others.

        A token may be listed more than once, and then has its first logit wherever a setting depends on that.
        """
        spread = np.full(vocab_size, -np.inf, np.float32)
        spread[tokens[::-1]] = logits[::-1]
        scores = logits + (self._process(spread, path, truncated=False, is_guess=True)[tokens] - spread[tokens])
        if not np.isfinite(scores.max()):
            return [0.0] * len(tokens)
        if self.temperature:
            min_p, top_k, top_p = self._truncation
            scores = truncate(scores, self.temperature, min_p=min_p, top_k=top_k, top_p=top_p)
            scores = scores + self.temperature * gumbel_noise(self._noise_key(path), tokens)
        return list(softmax(scores, 1 / inverse_temperature).tolist())

    def probabilities(self, logits: Floats, path: Sequence[int] = ()) -> Floats:
        """Return the distribution [vocab_size] of the token after `path`. The request must not be greedy."""
        return softmax(self._process(logits, path), self.temperature)

    def distribution(self, logits: Floats, path: Sequence[int] = (), *, truncated: bool = True) -> Distribution:
        """Return the distribution of the token after `path`."""
        key = self._noise_key(path)
        return Distribution(self._process(logits, path, truncated), self.temperature, key, self._gumbel_top_k)

    def own_key(self, purpose: str, ahead: int) -> bytes:
        """A key as those of `keys`, for the position after so many more tokens. Each purpose has independent noise."""
        return self._digest(purpose, self._position + ahead)

    def uniform(self, purpose: str, ahead: int = 0) -> float:
        """Return a number in [0, 1) from `own_key`."""
        return (self._key(purpose, self._position + ahead) >> 11) / 2**53

    def logprobs(self, logits: Floats, token: int, count: int) -> TokenLogprobs:
        return token_logprobs(logits, token, self._gumbel_top_k(logits, 0, 0, count, 1)[0] if count else [])

    def advance(self, *tokens: int) -> None:
        """Move past committed tokens."""
        self._position += len(tokens)
        self._keys = self._keys[8 * len(tokens) :]
        for token in tokens if self._penalised else ():
            self.edits.count(token)
        if self._thinking_budget:
            self._thinking_budget = self._thinking_budget.after(tokens)
        if self.grammar:
            self.grammar = reduce(Grammar.after, tokens, self.grammar)
            self.grammar.prepare()

    def _noise_key(self, path: Sequence[int]) -> int:
        """A greedy request adds no noise, so it saves the hash."""
        return self._key("token", self._position + len(path)) if self.temperature else 0

    def _key(self, purpose: str, position: int) -> int:
        return int.from_bytes(self._digest(purpose, position))

    def _digest(self, purpose: str, position: int) -> bytes:
        hashed = self._stream.copy()
        hashed.update(f"{purpose} {position}".encode())
        return hashed.digest()

    def _process(self, logits: Floats, path: Sequence[int], truncated: bool = True, is_guess: bool = False) -> Floats:
        """Apply every setting but the temperature, in vLLM's order. `logits` is left as it is.

        A guess goes without a grammar's masks if those are costly.
        """
        biases = self._guess_biases if is_guess else self._biases
        allowed, too_early = self.constraints(path, however_costly=not is_guess)
        if allowed is not None:
            logits = np.where(allowed, logits, -np.inf)
        if biases or too_early or self._penalised:
            logits = logits.copy()
        if biases:
            logits[biases[0]] += biases[1]
        if too_early:
            logits[self._stop_tokens] = -np.inf
        if self._penalised:
            self._penalise(logits, path)
        min_p, top_k, top_p = self._truncation
        if truncated and self.temperature and (min_p > 0 or top_k > 0 or top_p < 1) and np.isfinite(logits.max()):
            logits = truncate(logits, self.temperature, min_p=min_p, top_k=top_k, top_p=top_p)
        return logits

    def _penalise(self, logits: Floats, path: Sequence[int]) -> None:
        tokens, times = (self.edits.after(path) if path else self.edits).repeated()
        if self._repetition_penalty != 1:
            logits[tokens] *= np.where(logits[tokens] > 0, 1 / self._repetition_penalty, self._repetition_penalty)
        logits[tokens] -= (self.params.frequency_penalty * times + self.params.presence_penalty) * (times > 0)
