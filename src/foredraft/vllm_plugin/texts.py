"""Follows the tokens of vLLM's requests from step to step, inside a worker."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(eq=False)
class Text:
    tokens: list[int]
    draft: list[int] = field(default_factory=list)
    """What the target was last given to verify, as far as that is known."""
    continued: bool = False
    """Whether it was in an earlier step too."""


class TextsByContent:
    """vLLM gives a proposer rows without request ids, and moves them between steps."""

    def __init__(self) -> None:
        self._by_content: defaultdict[bytes, list[Text]] = defaultdict(list)

    def identify(self, rows: Sequence[NDArray[np.int32]], sampled: Sequence[Sequence[int]]) -> list[Text]:
        """The text in each row. A row ends with the tokens just sampled. Texts that are in no row are forgotten."""
        previous, self._by_content = self._by_content, defaultdict(list)
        texts = []
        for row, new in zip(rows, sampled, strict=True):
            if twins := previous[row[: len(row) - len(new)].tobytes()]:
                text = twins.pop(0)
                text.tokens += new
                text.continued = True
            else:
                text = Text(row.tolist())
            self._by_content[row.tobytes()].append(text)
            texts.append(text)
        return texts
