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


class BatchSampler(Protocol):
    """An input of `Backend.launch`, whose methods take and return the back end's arrays."""

    @property
    def reads_paths(self) -> bool:
        """Whether `draw` must read its rows' paths on the host, as for a grammar, so that no graph can hold it."""

    def top_k(
        self, logits: Array, paths: Paths, count: int, inverse_temperature: float = 1.0, vocabulary: Array | None = None
    ) -> Ranked:
        """`Sampler.guess` for a draft model's logits [rows, width]. A GPU leaves grammars out.

        `vocabulary` is [width] or [rows, width], and gives each logit's token, or -1 for one to ignore. No token may
        be listed twice in a row. Without it, the logits may be more or fewer than the target's.
        """

    def draw(self, logits: Array, paths: Paths, parents: Array) -> Array:
        """`Sampler.draw` for the target's logits: each row's token, or -1 if none can come next.

        `parents` gives the earlier row whose path lacks only this row's last token, or -1. A row whose path the target
        does not take may be skipped, and then has -1.
        """

    def logprobs(self, logits: Array, rows: Array, requests: Array, tokens: Array) -> Logprobs | None:
        """For the token that was drawn from each of these rows, or -1 for none. None if no request wants them."""
