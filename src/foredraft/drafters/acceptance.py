"""Running acceptance rates. They put the draft tokens of every drafter on one scale: the probability of acceptance."""


class Average:
    """A running mean that starts from a prior worth `weight` samples, and remembers about the last `window`."""

    def __init__(self, prior: float, *, weight: float, window: float) -> None:
        self.value = prior
        self._weight = weight
        self._window = window

    def add(self, sample: float) -> None:
        self._weight = min(self._weight + 1, self._window)
        self.value += (sample - self.value) / self._weight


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

    def record(self, hit: bool, expected: float) -> None:
        self._hits = 0.99 * self._hits + hit
        self._expected = 0.99 * self._expected + expected


class AcceptanceRate:
    """How often one class of draft tokens is accepted, given that the token before it was. It starts at `prior`."""

    def __init__(self, prior: float, form: RateCorrection) -> None:
        if not 0 <= prior <= 1:  # A child would then rank above its parent, and be verified without it.
            raise ValueError(f"an acceptance rate must be from 0 to 1, not {prior}")
        self._average = Average(prior, weight=16, window=256)
        self._correction = form

    @property
    def accept_prob(self) -> float:
        return self._average.value * self._correction.factor

    def record(self, hit: bool) -> None:
        self._correction.record(hit, self._average.value)
        self._average.add(hit)
