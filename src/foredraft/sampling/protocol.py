"""What sampling for all the rows of a pass takes and gives, on any back end."""

from typing import NamedTuple, Protocol

from foredraft.ops.arrays import Array


class Paths(NamedTuple):
    """What each row of some logits follows."""

    requests: Array
    """[rows]: the index of the row's sampler."""
    tokens: Array
    """[rows, depth]: the tokens after those that the sampler has seen, in order. An entry of -1 is skipped."""


class Ranked(NamedTuple):
    tokens: Array
    """[rows, count], best first. If fewer tokens are possible, the rest are -1."""
    probs: Array
    """[rows, count]. A token of -1 has 0."""


class Logprobs(NamedTuple):
    """Log-probabilities before temperature and penalties. Those of a request that wants none mean nothing."""

    chosen: Array
    """[rows]"""
    top_tokens: Array
    """[rows, at least the most that any request wants], best first and padded with -1."""
    top: Array


class Distributions(Protocol):
    """The next token's distribution p after each row of some logits. No request may be greedy.

    Each method answers for an array of row numbers, to whose shape its keys and powers are broadcast. A row of -1 is
    skipped. The host's log-probabilities are float64.
    """

    def top_k(self, rows: Array, count: int, inverse_temperature: float) -> Ranked:
        """As `BatchSampler.top_k`, with one more axis than `rows`."""

    def draw(self, rows: Array, keys: Array | None = None, powers: Array | None = None) -> Array:
        """A token in proportion to p ** power, or -1. Without `keys`, the noise is that of exact decoding."""

    def draw_among(self, rows: Array, tokens: Array) -> Array:
        """What `draw` would give if only `tokens` were allowed. They are [rows, count], distinct and padded with -1."""

    def logprob(self, rows: Array, tokens: Array) -> Array:
        """log p(token), which is -inf for a row or a token of -1. The two arrays are broadcast together."""

    def log_power_sum(self, rows: Array, powers: Array) -> Array:
        """log(sum(p ** power)), which is 0 for a row of -1."""


class BatchSampler(Protocol):
    """An input of `Backend.launch`, whose methods take and return the back end's arrays."""

    @property
    def reads_paths(self) -> bool:
        """Whether `draw` and `distributions` read the paths on the host, for a mask. No graph can do that."""

    def top_k(
        self, logits: Array, paths: Paths, count: int, inverse_temperature: float = 1.0, vocabulary: Array | None = None
    ) -> Ranked:
        """`Sampler.guess` for a draft model's logits [rows, width]. A GPU leaves grammars out.

        `vocabulary` is [width] or [rows, width], and gives each logit's token, or -1 for one to ignore. No token may
        be listed twice in a row. Without it, the logits may be more or fewer than the target's.
        """

    def draw(self, logits: Array, paths: Paths, parents: Array) -> Array:
        """Sample from the target's logits. Returns each row's token, or -1 if none can come next.

        `parents` gives the earlier row whose path lacks only this row's last token, or -1. A row whose path the target
        does not take may be skipped, and then has -1.
        """

    def distributions(self, logits: Array, paths: Paths, *, truncated: bool = True) -> Distributions:
        """For either model's logits, under grammars too. min_p, top_k and top_p apply only if `truncated`."""

    def logprobs(self, logits: Array, rows: Array, requests: Array, tokens: Array) -> Logprobs | None:
        """For the token that was drawn from each of these rows, or -1 for none. None if no request wants them."""
