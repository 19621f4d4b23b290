"""The layouts in which the kernels read quantised weights. Each type of weights is an entry of `FORMATS`.

A matrix is cut into panels of 32 outputs, and its inputs, padded with zeros, into steps of 256. One output has a record
for each step in each of three arrays [panels, steps, 32, words]: its codes' low bits, any high bits, and its scales.
A step is four planes of 64 inputs. Each plane is one bit field of the int16 words, and is one product on the tensor
cores, so nothing is interleaved while unpacking. Each output also has an fp32 factor, which keeps the rest in fp16.
"""

from dataclasses import dataclass
from typing import Literal

from foredraft.ops.dtype import DType
from foredraft.ops.rows import BLOCK_OUTPUTS

PANEL = BLOCK_OUTPUTS
PLANE, PLANES = 64, 4
STEP = PLANE * PLANES


@dataclass(frozen=True)
class Format:
    """weight = factor * (scale * number - min), where a code stands for the number."""

    low_bits: int
    high_bits: int
    numbers: Literal["integer", "table", "minifloat"]
    """A code minus `offset`, one of IQ4's 16 numbers, or a sign, an exponent and a mantissa."""
    offset: int
    scales: Literal["halves", "powers", "bytes", "pairs"]
    """What a record's int32 words hold.

    - halves: an fp16 scale for each group of each plane.
    - powers: a byte for each group of each plane, which is the exponent of an fp16 scale.
    - bytes: a byte for each group of each plane, then any mins alike, and then the two fp16 numbers that multiply them.
    - pairs: an fp16 scale and an fp16 offset for each two planes.
    """
    groups: int = 2
    """The number of scales in a plane."""
    has_mins: bool = False

    @property
    def scale_words(self) -> int:
        in_bytes = (1 + self.has_mins) * self.groups + 1
        return {"halves": 2 * self.groups, "powers": self.groups, "bytes": in_bytes, "pairs": 2}[self.scales]


FORMATS = {
    DType.Q8_0: Format(8, 0, "integer", 128, "halves"),
    DType.Q4_0: Format(4, 0, "integer", 8, "halves"),
    DType.Q5_0: Format(4, 1, "integer", 16, "halves"),
    DType.IQ4_NL: Format(4, 0, "table", 0, "halves"),
    DType.MXFP4: Format(4, 0, "minifloat", 0, "powers"),
    DType.Q2_K: Format(2, 0, "integer", 0, "bytes", groups=4, has_mins=True),
    DType.Q3_K: Format(2, 1, "integer", 4, "bytes", groups=4),
    DType.Q4_K: Format(4, 0, "integer", 0, "bytes", has_mins=True),
    DType.Q5_K: Format(4, 1, "integer", 0, "bytes", has_mins=True),
    DType.Q6_K: Format(4, 2, "integer", 32, "bytes", groups=4),
    DType.IQ4_XS: Format(4, 0, "table", 0, "bytes"),
    DType.Q4_Z: Format(4, 0, "integer", 0, "pairs"),
    DType.FP8: Format(8, 0, "minifloat", 0, "pairs"),
}
