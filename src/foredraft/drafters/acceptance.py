"""How often each kind of guess turns out right. These make the scores of different drafters comparable."""


class Average:
    """A running mean that starts from a prior worth `weight` samples, and remembers about `window` of them."""

    def __init__(self, prior: float, *, weight: float, window: float) -> None:
        self.value = prior
        self._weight = weight
        self._window = window

    def add(self, sample: float) -> None:
        self._weight = min(self._weight + 1, self._window)
        self.value += (sample - self.value) / self._weight


class RateCorrection:
    """How a source of guesses has lately done against its hit rates.

    Each rate sees few samples and moves slowly. This sees them all, so a poor drafter is found out in a few steps.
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
    """The record of one kind of guess."""

    def __init__(self, prior: float, form: RateCorrection) -> None:
        self._average = Average(prior, weight=16, window=256)
        self._form = form

    @property
    def accept_prob(self) -> float:
        return self._average.value * self._form.factor

    def record(self, hit: bool) -> None:
        self._form.record(hit, self._average.value)
        self._average.add(hit)
