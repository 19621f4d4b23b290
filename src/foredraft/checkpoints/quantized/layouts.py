"""Where each library keeps a quantised matrix's codes, scales and zero points.

Making a layout checks the types and shapes of its tensors. Their contents are read only when they are asked for.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.quantized.scheme import Layout, Scheme
from foredraft.checkpoints.safetensors import ELEMENTS, FLOATS, Entry, lacks, read_entry, read_whole
from foredraft.errors import ForedraftError
from foredraft.ops.dtype import Tensor
from foredraft.ops.weight_blocks import Codes, unpack_codes

_EXPONENTS = ("U8", "F8_E8M0")
_AWQ_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)


@dataclass(frozen=True)
class Parts:
    """The tensors of one matrix, whose names are `stem` and a suffix."""

    model_name: str
    entries: Mapping[str, Entry]
    stem: str
    expert: int | None = None
    """The matrix's place on their first axis, if they are stacks of experts."""

    def __contains__(self, suffix: str) -> bool:
        return self.stem + suffix in self.entries

    def get(self, suffix: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Entry:
        """The tensor, which must have one of these types, and one of these shapes if any are given."""
        if suffix not in self:
            raise lacks(self.model_name, self.stem + suffix)
        entry = self.entries[self.stem + suffix]
        if entry.dtype not in dtypes:
            raise self.misfit(suffix, f"is in {entry.dtype} where its config implies {' or '.join(dtypes)}")
        if self.expert is not None:
            if not entry.shape or self.expert >= entry.shape[0]:
                raise self.misfit(suffix, "has too few experts")
            size = math.prod(entry.shape[1:]) * ELEMENTS[entry.dtype].itemsize
            entry = replace(entry, shape=entry.shape[1:], offset=entry.offset + self.expert * size)
        if shapes and entry.shape not in shapes:
            raise self.misfit(suffix, f"has the shape {list(entry.shape)} where its config implies {list(shapes[0])}")
        return entry

    def matrix(self, suffix: str, dtype: str, axes: int = 2) -> Entry:
        if len((entry := self.get(suffix, [dtype])).shape) != axes or 0 in entry.shape:
            raise self.misfit(suffix, f"has the shape {list(entry.shape)}, which is not that of a matrix")
        return entry

    def misfit(self, suffix: str, problem: str) -> ForedraftError:
        return ForedraftError(
            f"{self.stem}{suffix} of {self.model_name} {problem}; download the model again, and use the config.json "
            "that was saved with these weights."
        )


class StoredMatrix(ABC):
    """A matrix of [outputs, inputs]. Its codes and zero points are presented as unsigned, whatever the file has."""

    codes_suffix: ClassVar[str]
    """What follows the stem in the name of the tensor of codes."""
    name_suffix: ClassVar[str] = ""
    """What follows the stem in the name that the matrix has in a checkpoint of floats."""

    def __init__(self, parts: Parts, scheme: Scheme, outputs: int, inputs: int) -> None:
        self.parts, self.scheme, self.outputs, self.inputs = parts, scheme, outputs, inputs
        self.grid = math.ceil(outputs / scheme.group_rows), math.ceil(inputs / (scheme.group_size or inputs))
        """The shape of the scales, and of the zero points."""
        self._groups: Entry | None = None

    @abstractmethod
    def codes(self, first: int, count: int) -> Codes:
        """Those of some rows."""

    @abstractmethod
    def scales(self) -> NDArray[np.float32]:
        """Anything that broadcasts to `grid`."""

    def zeros(self) -> Codes | None:
        """The same for the zero points, if the file has any."""
        return None

    def groups(self) -> Tensor | None:
        """The group of each input, if the file lists them."""
        return read_whole(self._groups) if self._groups else None

    def _words(self, codes: int) -> int:
        """How many 32-bit words hold so many codes."""
        return math.ceil(codes * self.scheme.bits / 32)

    def _unpack(self, words: Tensor, count: int) -> Codes:
        return unpack_codes(np.ascontiguousarray(words).view(np.uint8), self.scheme.bits)[:, :count]

    def _groups_entry(self, suffix: str) -> Entry | None:
        is_listed = suffix in self.parts or self.scheme.act_order
        return self.parts.get(suffix, ["I32", "I64"], (self.inputs,)) if is_listed else None


class _Transposed(StoredMatrix):
    """AWQ and GPTQ store a matrix with its inputs first: `scales` is [groups, outputs], and so is `qzeros`, packed.

    A run of outputs is then spread over all of `qweight`, which is read once and kept while the matrix is in use.
    """

    codes_suffix, name_suffix = ".qweight", ".weight"

    def __init__(self, parts: Parts, scheme: Scheme, outputs: int, inputs: int) -> None:
        super().__init__(parts, scheme, outputs, inputs)
        self._scales = parts.get(".scales", FLOATS, self.grid[::-1])
        self._zeros = parts.get(".qzeros", ["I32"], (self.grid[1], self._words(outputs)))

    def scales(self) -> NDArray[np.float32]:
        return read_whole(self._scales).T.astype(np.float32)

    @cached_property
    def _qweight(self) -> Tensor:
        return read_whole(self.parts.matrix(self.codes_suffix, "I32"))


class _Awq(_Transposed):
    """`qweight` is [inputs, outputs / 8]. From its lowest bits on, a word has the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        inputs, words = parts.matrix(self.codes_suffix, "I32").shape
        super().__init__(parts, scheme, 8 * words, inputs)

    def codes(self, first: int, count: int) -> Codes:
        return self._rows(self._qweight[:, first // 8 : math.ceil((first + count) / 8)])[first % 8 :][:count]

    def zeros(self) -> Codes:
        return self._rows(read_whole(self._zeros))

    def _rows(self, words: Tensor) -> Codes:
        shifted = np.ascontiguousarray(words.T).view(np.uint32)[:, None] >> _AWQ_SHIFTS[:, None]
        return (shifted & 15).astype(np.uint8).reshape(-1, len(words))


class _Gptq(_Transposed):
    """`qweight` is [inputs * bits / 32, outputs]. The first version of the format stores each zero point less one."""

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        words, outputs = parts.matrix(self.codes_suffix, "I32").shape
        super().__init__(parts, scheme, outputs, 32 * words // scheme.bits)
        self._groups = self._groups_entry(".g_idx")

    def codes(self, first: int, count: int) -> Codes:
        return self._unpack(self._qweight[:, first : first + count].T, self.inputs)

    def zeros(self) -> Codes:
        words, bits = read_whole(self._zeros).view(np.uint32), self.scheme.bits
        if self.scheme.layout == "gptq_v2":
            return self._unpack(words, self.outputs).T
        if bits == 3:
            return ((self._unpack(words, self.outputs).T + 1) % 8).astype(np.uint8)
        # GPTQModel subtracts the ones from whole words, so a zero point of 0 has borrowed from its neighbour.
        return self._unpack(words + np.uint32(0xFFFFFFFF // (2**bits - 1)), self.outputs).T


class _RowMajor(StoredMatrix):
    """Every other layout has a row for each output. The stem is the matrix's whole name, with its ".weight"."""

    def __init__(self, parts: Parts, scheme: Scheme, codes: Entry, inputs: int) -> None:
        super().__init__(parts, scheme, codes.shape[0], inputs)
        self._codes = codes
        # Despite its name, weight_scale_inv multiplies the values.
        suffix = next(filter(parts.__contains__, ("_scale_inv", "_scales")), "_scale")
        shapes = [self.grid] if scheme.group_size else [self.grid, self.grid[:1], (1, 1), (1,), ()]
        dtypes = {"MXFP4": _EXPONENTS, "NVFP4": ["F8_E4M3"], "FP8": [*FLOATS, *_EXPONENTS]}.get(scheme.title, FLOATS)
        self._scales = parts.get(suffix, dtypes, *shapes)
        self._divisor = parts.get("_global_scale", FLOATS, (1,), ()) if scheme.title == "NVFP4" else None
        self._groups = self._groups_entry("_g_idx")
        self._zeros = None
        if not scheme.floating and (not scheme.symmetric or "_zero_point" in parts):
            is_packed = parts.get("_zero_point", ["I8", "I32"]).dtype == "I32"
            shape = (self._words(self.outputs), self.grid[1]) if is_packed else self._scales.shape
            self._zeros = parts.get("_zero_point", ["I8", "I32"], shape)

    def codes(self, first: int, count: int) -> Codes:
        rows = read_entry(self._codes, first, count).reshape(count, -1)
        return self._unsigned(rows, self.codes_suffix) if rows.dtype == np.int8 else self._unpack(rows, self.inputs)

    def scales(self) -> NDArray[np.float32]:
        scales: Tensor = read_whole(self._scales).astype(np.float32).reshape(*self._scales.shape[:1] or [1], -1)
        with np.errstate(all="ignore"):  # What is not finite is reported as damage.
            if self._scales.dtype in _EXPONENTS:
                scales = np.ldexp(np.ones_like(scales), scales.astype(np.int32) - 127)
            elif self._divisor:
                scales = scales / read_whole(self._divisor).astype(np.float32)
        return scales

    def zeros(self) -> Codes | None:
        if self._zeros is None:
            return None
        if (zeros := read_whole(self._zeros)).dtype == np.int32:
            return self._unpack(zeros.T, self.outputs).T
        return self._unsigned(zeros.reshape(*zeros.shape[:1] or [1], -1), "_zero_point")

    def _unsigned(self, values: Tensor, suffix: str) -> Codes:
        codes: Codes = values.view(np.uint8) + np.uint8(2 ** (self.scheme.bits - 1))
        if int(codes.max()) >> self.scheme.bits:
            raise self.parts.misfit(suffix, f"has values of more than the {self.scheme.bits} bits that its config says")
        return codes


class _Plain(_RowMajor):
    """The weights have their usual name and shape, and a byte each."""

    codes_suffix = ""

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        codes = parts.matrix(self.codes_suffix, "F8_E4M3" if scheme.floating else "I8")
        super().__init__(parts, scheme, codes, codes.shape[1])


class _Packed(_RowMajor):
    """compressed-tensors packs each row into words, and the zero points likewise along their columns."""

    codes_suffix = "_packed"

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        codes = parts.matrix(self.codes_suffix, "U8" if scheme.floating else "I32")
        if scheme.floating:
            super().__init__(parts, scheme, codes, 2 * codes.shape[1])
            return
        sizes = read_whole(replace(parts, expert=None).get("_shape", ["I32", "I64"], (2,), (3,)))
        super().__init__(parts, scheme, codes, max(1, int(sizes[-1])))
        parts.get(self.codes_suffix, ["I32"], (int(sizes[-2]), self._words(self.inputs)))


class _GptOss(_RowMajor):
    """The codes are [outputs, groups, 16], with two in each byte."""

    codes_suffix = "_blocks"

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        outputs, groups, _ = parts.matrix(self.codes_suffix, "U8", axes=3).shape
        super().__init__(parts, scheme, parts.get(self.codes_suffix, ["U8"], (outputs, groups, 16)), 32 * groups)


LAYOUTS: dict[Layout, type[_Awq | _Gptq | _Plain | _Packed | _GptOss]] = {
    "awq": _Awq,
    "gptq": _Gptq,
    "gptq_v2": _Gptq,
    "plain": _Plain,
    "packed": _Packed,
    "gpt-oss": _GptOss,
}
