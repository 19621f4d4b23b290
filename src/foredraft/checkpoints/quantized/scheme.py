"""How a checkpoint's layers are quantised, and which type of matrix holds each of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from foredraft.ops.dtype import DType

Layout = Literal["awq", "gptq", "gptq_v2", "packed", "plain", "gpt-oss"]
"""How the codes, scales and zero points lie in tensors; see `layouts.py`."""


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A weight is scale * (code - zero point), or scale * value if the codes are `floating`."""

    layout: Layout
    bits: int
    floating: bool = False
    symmetric: bool = True
    """Whether every zero point is the middle code, 2 ** (bits - 1)."""
    group_size: int | None = None
    """How many inputs share a scale, or None if a whole row does."""
    group_rows: int = 1
    """How many outputs share a scale. Without a `group_size`, the whole tensor may also have a single scale."""
    act_order: bool = False
    """Whether a group's inputs are scattered over the row, so that a tensor lists the group of each input."""

    @property
    def title(self) -> str:
        if self.floating:
            return "FP8" if self.bits == 8 else "MXFP4" if self.group_size == DType.MXFP4.block_size else "NVFP4"
        return f"{'act-order ' * self.act_order}{'asymmetric ' * (not self.symmetric)}{self.bits}-bit"

    def exact_type(self, inputs: int) -> DType | None:
        """The smallest type that holds the codes of rows of this length as they are, if any does."""
        group = self.group_size or inputs
        fitting = (dtype for dtype in self._types() if inputs % dtype.block_size == group % dtype.block_size == 0)
        return next(fitting, None)

    def storage(self, inputs: int) -> DType:
        """What no type holds exactly is dequantised, and widened to int8."""
        return self.exact_type(inputs) or DType.Q8_0

    def _types(self) -> list[DType]:
        if self.floating:
            return [DType.FP8 if self.bits == 8 else DType.MXFP4]
        signed_bits = self.bits + (not self.symmetric)  # the width of code - zero point
        if self.act_order or signed_bits > 8:
            return []
        if signed_bits == 5:
            return [DType.Q5_0] if self.symmetric else [DType.Q4_Z, DType.Q5_0]
        return [DType.Q4_0 if signed_bits <= 4 else DType.Q8_0]


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    """The `quantization_config` of config.json. A layer's name here has no ".weight"."""

    method: str
    named: Mapping[str, Scheme] = field(default_factory=dict)
    patterns: Sequence[tuple[re.Pattern[str], Scheme]]
    """The first that matches gives the scheme of a layer that is not `named`."""
    ignored: Sequence[re.Pattern[str]] = ()
    """The layers that were left as floats. Once the weights are downloaded, their own types decide that."""

    def scheme(self, layer: str) -> Scheme | None:
        """The layer's scheme, if it is quantised at all."""
        names = _spellings(layer)
        named = (self.named[name] for name in names if name in self.named)
        matched = (scheme for pattern, scheme in self.patterns if any(map(pattern.match, names)))
        return next(named, None) or next(matched, None)

    def expected_type(self, layer: str, inputs: int) -> DType | None:
        """The layer's type according to the config alone, or None if that leaves it as floats."""
        # A config names single experts, and the first stands for all.
        layer = layer.replace(".experts.", ".experts.0.")
        names, scheme = _spellings(layer), self.scheme(layer)
        is_ignored = any(pattern.match(name) for pattern in self.ignored for name in names)
        return scheme.storage(inputs) if scheme and not is_ignored else None


def float_type(storage: DType) -> DType:
    """The float type in which weights of a quantised type are read without rounding."""
    return DType.BF16 if storage is DType.MXFP4 else DType.F32


def _spellings(layer: str) -> tuple[str, ...]:
    """A multimodal model's config has either of two longer names for a layer of its language model."""
    return layer, f"language_model.{layer}", layer.replace("model.", "model.language_model.", 1)
