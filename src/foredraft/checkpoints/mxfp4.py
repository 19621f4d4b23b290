"""gpt-oss's experts in safetensors, where a tensor in MXFP4 is stored as two: NAME_blocks and NAME_scales."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.errors import ForedraftError
from foredraft.ops.dtype import DType, Tensor

_BLOCKS, _SCALES = "_blocks", "_scales"
_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Mxfp4Checkpoint(Checkpoint):
    """Each such pair appears as one tensor called NAME."""

    def __init__(self, model_name: str, weights: Sequence[Path], settings: Sequence[Path] = ()) -> None:
        super().__init__(model_name, weights, settings)
        self._paired = {name.removesuffix(_BLOCKS) for name in self._entries if name.endswith(_BLOCKS)}
        for name in self._paired:
            blocks, scales = self._entry(name + _BLOCKS), self._entry(name + _SCALES)
            if (blocks.dtype, scales.dtype, blocks.shape) != ("U8", "U8", (*scales.shape, 16)) or not scales.shape:
                raise ForedraftError(f"{name} of {model_name} is not in MXFP4; download the model again.")
            self._entries[name] = replace(blocks, shape=(*scales.shape[:-1], 32 * scales.shape[-1]))

    def dtype(self, name: str) -> DType:
        return DType.BF16 if name in self._paired else super().dtype(name)

    def storage(self, name: str) -> DType:
        return DType.MXFP4 if name in self._paired else super().storage(name)

    def read_rows(self, name: str, first: int, count: int, *, stored: bool = False) -> Tensor:
        if name not in self._paired:
            return super().read_rows(name, first, count)
        pairs, exponents = (self._rows(name + part, first, count) for part in (_BLOCKS, _SCALES))
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*exponents.shape, 32)
        if not stored:
            values: Tensor = np.ldexp(_VALUES[codes], exponents[..., None].astype(np.int32) - 127)
            return values.reshape(*exponents.shape[:-1], -1).astype(DType.BF16.block)
        blocks = np.empty(exponents.shape, DType.MXFP4.block)
        blocks["exponent"], blocks["values"] = exponents, codes[..., :16] | codes[..., 16:] << 4
        return blocks
