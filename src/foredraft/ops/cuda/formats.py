"""The layouts in which the kernels read quantised weights. Each type of weights is an entry of `FORMATS`.

A matrix is cut into panels of 32 outputs, and its inputs, padded with zeros, into steps of 256. One output has a record
for each step in each of three int32 arrays [panels, steps, 32, words]: its codes' low bits, any high bits, and its
scales. Each output also has an fp32 factor, which keeps the rest within fp16's range.

A step is four planes of 64 inputs, and each plane is one product on the tensor cores. The two halves of a word belong
to adjacent inputs, and have a bit field for each plane, so a shift and a mask unpack two weights. Fields of 8 bits take
two runs of words. With fields of 2 bits or 1, a half goes on with those of the input that lies 32 or 16 further.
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
    """What a record's scale words hold.

    - halves: an fp16 scale for each group of each plane.
    - powers: a byte for each group of each plane, which is the exponent of an fp16 scale.
    - bytes: a byte for each group of each plane, with 128 added, then any mins, and then an fp16 factor for each.
    - pairs: an fp16 scale and a zero point for each two planes.
    """
    groups: int = 2
    """The number of scales in a plane."""
    has_mins: bool = False

    @property
    def unit(self) -> float:
        """The kernels read a number as this multiple of itself, which the factors make up for."""
        return {"integer": 2.0**-24, "table": 1.0, "minifloat": 2.0**-14 if self.low_bits == 4 else 2.0**-8}[
            self.numbers
        ]

    @property
    def scale_exponent(self) -> int:
        """Each output's largest scale is just below 2 to this power, so that no weight overflows fp16."""
        return 8 if self.numbers == "table" else 15

    @property
    def scale_words(self) -> int:
        in_bytes = (1 + self.has_mins) * self.groups + 1
        return {"halves": 2 * self.groups, "powers": self.groups, "bytes": in_bytes, "pairs": 2}[self.scales]

    @property
    def words(self) -> tuple[int, int, int]:
        """The size of a record in each of the three arrays."""
        return STEP * self.low_bits // 32, STEP * self.high_bits // 32, self.scale_words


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
