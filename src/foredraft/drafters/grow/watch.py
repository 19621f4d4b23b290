"""Warns about a trained drafter that is almost never right. With the wrong target, nothing else would tell."""

import logging

from foredraft.ops.verification import Review

_MIN_DRAFTS = 100
_MIN_RATE = 0.15  # Even the small bundled drafters reach 0.25 to 0.55, except on scripts that they never saw.


class AcceptanceWatch:
    """Counts how often the draft model's first choice for the next token is the target's, since start-up."""

    def __init__(self, drafter: str, target: str) -> None:
        self._names = drafter, target
        self._drafts = self._hits = 0
        self._warned = False

    def record(self, review: Review) -> None:
        """Drafts that the model had no part in do not count."""
        if self._warned:
            return
        hits = review.hits[review.judged & (review.first_choices == 1) & (review.depths == 1)]
        self._drafts += len(hits)
        self._hits += int(hits.sum())
        if self._drafts >= _MIN_DRAFTS and self._hits < _MIN_RATE * self._drafts:
            self._warned = True
            logging.getLogger("foredraft").warning(
                "%s predicted the next token of %s only %d times in %d, far less often than a suitable drafter "
                "does. The text is unaffected, but drafting gains little. It was probably trained for another "
                "checkpoint (a base model, a fine-tune or a later edition), or for other text (another language, "
                "shorter contexts, or prompts in the chat template). Use the drafter that was made for this "
                "checkpoint, or give a small model as the draft.",
                *(*self._names, self._hits, self._drafts),
            )
