"""A linear layer's weights on the device. In a gated matrix, each row of the gate is followed by its row of `up`."""

import numpy as np
import torch

from foredraft.ops.arrays import Floats
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cpu.matrix import PackedMatrix
from foredraft.ops.cuda import repack
from foredraft.ops.cuda.formats import FORMATS, PANEL, STEP, Format
from foredraft.ops.dtype import DType, Tensor
from foredraft.ops.reference.ops import TORCH_DTYPES, to_torch
from foredraft.ops.smoothing import SmoothedMatrix

_REPACKED_AT_ONCE = 1 << 24  # weights, each of which takes about 20 bytes meanwhile


class CudaMatrix(SmoothedMatrix):
    format: Format | None = None
    """How its weights are quantised, if they are."""
    arrays: list[torch.Tensor]
    """Float weights are one array [height, inputs]. `formats` describes the four of quantised weights."""
    input_dtype: torch.dtype
    """The type in which it multiplies."""

    def __init__(self, outputs: int, inputs: int, gated: bool) -> None:
        self.inputs, self.gated = inputs, gated
        self.padded_inputs = inputs + -inputs % STEP if self.format else inputs
        self.height = (1 + gated) * outputs
        self.bias: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def load(self, first_row: int, rows: Tensor) -> None:
        raise NotImplementedError

    def load_bias(self, bias: Floats) -> None:
        self.bias = torch.empty(self.height, device=self.arrays[0].device)
        self.bias[self._places(0, self.height)] = to_torch(bias).to(self.bias)

    def _places(self, first_row: int, count: int) -> torch.Tensor:
        """Where some rows of a checkpoint's matrix lie in this one."""
        rows, half = torch.arange(first_row, first_row + count, device=self.arrays[0].device), self.height // 2
        return 2 * (rows % half) + rows // half if self.gated else rows


class FloatMatrix(CudaMatrix):
    def __init__(self, outputs: int, inputs: int, dtype: DType, gated: bool, device: str) -> None:
        super().__init__(outputs, inputs, gated)
        self.input_dtype = TORCH_DTYPES[dtype]
        self.weight = torch.empty(self.height, inputs, dtype=self.input_dtype, device=device)
        self.arrays = [self.weight]

    def load(self, first_row: int, rows: Tensor) -> None:
        self.weight[self._places(first_row, len(rows))] = to_torch(rows).to(self.weight)


class QuantizedMatrix(CudaMatrix):
    """Its rows gather on the host, and move to the device once the last has been loaded."""

    input_dtype = torch.float16
    format: Format

    def __init__(self, outputs: int, inputs: int, dtype: DType, gated: bool, device: str, host: CpuBackend) -> None:
        self.format = FORMATS[dtype]
        super().__init__(outputs, inputs, gated)
        self._dtype, self._host, self._missing_rows = dtype, host, self.height
        self._gathered: PackedMatrix | Tensor | None = None
        records = -(-self.height // PANEL), self.padded_inputs // STEP, PANEL
        self.arrays = [torch.empty(*records, words, dtype=torch.int32, device=device) for words in self.format.words]
        self.arrays.append(torch.empty(self.height, device=device))

    def load(self, first_row: int, rows: Tensor) -> None:
        if self._gathered is None:
            self._gathered = self._host_matrix()
        if isinstance(self._gathered, PackedMatrix):
            self._gathered.load(first_row, rows)
        else:
            self._gathered[first_row : first_row + len(rows)] = rows
        self._missing_rows -= len(rows)
        if not self._missing_rows:
            self._upload(self._gathered)
            self._gathered = None

    def _host_matrix(self) -> PackedMatrix | Tensor:
        if self.format.scales == "pairs":
            return np.empty((self.height, self.inputs // self._dtype.block_size), self._dtype.block)
        packed = self._host.matrix(self.height, self.inputs, self._dtype)
        packed.input_scales = self.input_scales
        return packed

    def _upload(self, gathered: PackedMatrix | Tensor) -> None:
        if isinstance(gathered, PackedMatrix):
            data, unit, read = gathered.contents().reshape(len(self.arrays[0]), -1), PANEL, repack.from_panels
        else:
            data, unit, read = gathered.view(np.uint8).reshape(*gathered.shape, -1), 1, repack.from_blocks
        *arrays, factors = self.arrays
        step = max(1, _REPACKED_AT_ONCE // (unit * self.inputs))
        for first in range(0, len(data), step):
            unpacked = read(torch.tensor(data[first : first + step], device=factors.device), self._dtype)
            *records, own_factors = repack.to_records(unpacked, self.format)
            places = self._places(first * unit, count := min(step * unit, self.height - first * unit))
            for array, own in zip(arrays, records, strict=True):
                array[places // PANEL, :, places % PANEL] = own[:count]
            factors[places] = own_factors[:count]
