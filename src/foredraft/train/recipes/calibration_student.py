"""The trainable form of a block drafter's calibration.

It is shown the true previous tokens, and is left out of some blocks so that the drafter also works without it, as it
must in other engines.
"""

from collections.abc import Mapping

import torch

from foredraft.drafters.block.dflash.calibration import CORRECT, MIX, calibrate, load_calibration
from foredraft.drafters.block.dflash.config import BlockConfig
from foredraft.ops.reference.ops import TorchMatrix, TorchOps
from foredraft.train.recipes.loaders import TrainableLoader
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.recipes.whitening import inverse, whitening

_NAMES = f"{MIX}.weight", f"{MIX}.bias", f"{CORRECT}.weight"
_COMMON_TOKENS = 8192
_CORRECTION_GAIN = 0.15


class CalibrationStudent(torch.nn.Module):
    """Learns on inputs and outputs of about unit variance, so that the block drafter's learning rate suits it too."""

    transforms: torch.Tensor
    """[3, hidden, hidden]: what gives that variance to the embeddings, the masks' states and the LM head's rows."""

    def __init__(self, config: BlockConfig, teacher: Teacher, start: Mapping[str, torch.Tensor]) -> None:
        """`start` holds the drafter's tensors. If the calibration's are not among them, it starts by doing nothing."""
        super().__init__()
        self._config, self._teacher = config, teacher
        common, hidden, size = teacher.by_frequency[:_COMMON_TOKENS], config.hidden_size, config.calibration_size
        states = torch.eye(hidden) / start["norm.weight"].float().square().mean().sqrt()
        corrections = _CORRECTION_GAIN * whitening(teacher.head[common])
        self.register_buffer("transforms", torch.stack([whitening(teacher.embedding[common]), states, corrections]))
        if _NAMES[0] in start:
            tensors = _transformed(*(start[name].float() for name in _NAMES), transforms=inverse(self.transforms))
        else:
            mix = torch.cat([torch.randn(size, 2 * hidden) / (2 * hidden) ** 0.5, torch.zeros(size, size)], 1)
            tensors = mix, torch.zeros(size), torch.zeros(hidden, size)
        self.weights = torch.nn.ParameterList(tensors)

    def tensors(self, dtype: torch.dtype = torch.float32) -> dict[str, torch.Tensor]:
        """Returns the weights under the names and in the layout of the checkpoint."""
        weights = (weight.to(dtype) for weight in self.weights)
        return dict(zip(_NAMES, _transformed(*weights, transforms=self.transforms.to(dtype)), strict=True))

    def forward(self, states: torch.Tensor, tokens: torch.Tensor, is_mask: torch.Tensor) -> torch.Tensor:
        """Returns the corrections [blocks, size - 1, hidden] of the `states` at the slots after each anchor.

        `tokens` and `is_mask` are [blocks, size]. The tokens are the true ones, since a draft token matters only if all
        those before it are accepted. The memory starts again at a block's first mask.
        """
        config, teacher, pointwise = self._config, self._teacher, self._teacher.pointwise
        calibration = load_calibration(TrainableLoader(config.decoder, self.tensors(pointwise.dtype)), config)
        assert calibration
        memory, corrections = states.new_zeros(len(tokens), config.calibration_size), []
        for state, previous, remembers in zip(states.unbind(1), tokens.T, is_mask.T, strict=False):
            ops = TorchOps((), previous, previous, previous, None, pointwise)
            inputs = torch.cat([state, memory * remembers[:, None]], 1)
            correction, memory = calibrate(ops, calibration, TorchMatrix(teacher.embedding), inputs)
            corrections.append(correction)
        return torch.stack(corrections, 1)


def _transformed(*tensors: torch.Tensor, transforms: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Folds the transforms, or their inverses, into the tensors that `_NAMES` lists."""
    (mix, bias, correct), hidden = tensors, transforms.shape[1]
    embedded, state, memory = mix.split([hidden, hidden, len(mix)], 1)
    return torch.cat([embedded @ transforms[0], state @ transforms[1], memory], 1), bias, transforms[2] @ correct
