"""Running acceptance rates. They put the draft tokens of every drafter on one scale: the probability of acceptance."""

PRIOR_WEIGHT, RATE_WINDOW = 16, 256
"""An acceptance rate's prior is worth the first number of samples, and the rate remembers about the second."""
DOUBTED_WEIGHT = 3
_LEAST_CALLS = 24


class Average:
    """A running mean that starts from a prior worth `weight` samples, and remembers about the last `window`."""

    def __init__(self, prior: float, *, weight: float, window: float) -> None:
        self.value = prior
        self._weight = weight
        self._window = window

    def add(self, total: float, count: float = 1) -> None:
        """Add `count` samples, whose sum is `total`. However many come at once, earlier calls are remembered too."""
        self._weight = min(self._weight + count, max(self._window, _LEAST_CALLS * count))
        self.value += (total - count * self.value) / max(self._weight, count)

    def doubt(self) -> None:
        """Let the samples so far count for no more than `DOUBTED_WEIGHT` new ones."""
        self._weight = min(self._weight, DOUBTED_WEIGHT)


class RateCorrection:
    """A factor of at most 1 that is shared by all the acceptance rates of one drafter: recent hits / expected hits.

    Each rate sees few samples and so moves slowly. This factor sees them all, so it exposes a poor drafter within a
    few steps.
    """

    def __init__(self) -> None:
        self._hits = self._expected = 0.0

    @property
    def factor(self) -> float:
        return min(1.0, (self._hits + 3) / (self._expected + 3))

    def record(self, hits: float, expected: float, count: float = 1) -> None:
        """Add `count` samples. Among many, the earlier ones have faded as they would have one by one."""
        kept = 0.99**count
        share = (1 - kept) / 0.01 / count if count else 0.0
        self._hits = kept * self._hits + share * hits
        self._expected = kept * self._expected + share * expected

    def doubt(self) -> None:
        """Let the samples so far count for no more than `DOUBTED_WEIGHT` expected hits."""
        kept = DOUBTED_WEIGHT / max(self._expected, DOUBTED_WEIGHT)
        self._hits, self._expected = kept * self._hits, kept * self._expected


class AcceptanceRate:
    """How often one class of draft tokens is accepted, given that the token before it was. It starts at `prior`."""

    def __init__(self, prior: float, form: RateCorrection) -> None:
        if not 0 <= prior <= 1:  # A child would then rank above its parent, and be verified without it.
            raise ValueError(f"an acceptance rate must be from 0 to 1, not {prior}")
        self._average = Average(prior, weight=PRIOR_WEIGHT, window=RATE_WINDOW)
        self._correction = form

    @property
    def accept_prob(self) -> float:
        return self._average.value * self._correction.factor

    def record(self, hit: bool) -> None:
        self._correction.record(hit, self._average.value)
        self._average.add(hit)
