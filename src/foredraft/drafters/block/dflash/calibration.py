"""The previous-token head that foredraft trains, for every back end and for training.

A mask token cannot see which tokens are drafted before it. This small recurrent network reads them one at a time, and
corrects each mask's hidden state before the LM head. It has no table over the vocabulary, as DSpark's Markov head has,
but reads the target's frozen embedding, so it learns from little data.
"""

from dataclasses import dataclass

from foredraft.drafters.block.dflash.config import BlockConfig
from foredraft.models.loaders import WeightLoader
from foredraft.ops.protocol import Matrix, Ops, Value

MIX, CORRECT = "calibration.mix", "calibration.correct"


@dataclass(frozen=True)
class Calibration:
    mix: Matrix
    """Reads the previous token's embedding, the mask's hidden state and the memory of the position before."""
    correct: Matrix
    """Turns the new memory into a correction of the hidden state."""


def load_calibration(loader: WeightLoader, config: BlockConfig) -> Calibration | None:
    if not (size := config.calibration_size):
        return None
    hidden = config.hidden_size
    return Calibration(loader.matrix({MIX: size}, 2 * hidden + size, bias=True), loader.matrix({CORRECT: hidden}, size))


def calibrate(ops: Ops[Value], calibration: Calibration, embedding: Matrix, inputs: Value) -> tuple[Value, Value]:
    """Returns the correction and the new memory. Each row's token is the one before the position that it predicts.

    `inputs` holds the mask's normalised hidden state beside the memory, which is zero at a block's first mask.
    """
    memory = ops.silu(ops.linear(ops.concat([ops.embed(embedding), inputs]), calibration.mix))
    return ops.linear(memory, calibration.correct), memory
