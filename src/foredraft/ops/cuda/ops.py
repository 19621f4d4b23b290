"""The operations of a pass on the GPU. They see only tensors that are already there, so a graph can capture them."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from foredraft.ops.backend import Norm
from foredraft.ops.cuda.kernels import attention, heads, linear, pointwise
from foredraft.ops.cuda.layout import Field, Sizes, Tiling
from foredraft.ops.torch_ops import Pointwise, TorchMatrix, TorchOps


class Constants:
    """The device's copies of what a model keeps on the host. They are made in its first pass, before any capture."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._norms: dict[int, tuple[Norm, Norm]] = {}
        self._frequencies: dict[tuple[float, ...], torch.Tensor] = {}

    def norm(self, norm: Norm) -> Norm:
        if id(norm) not in self._norms:
            self._norms[id(norm)] = norm, Norm(norm.weight.to(self._device, torch.float32), norm.eps)
        return self._norms[id(norm)][1]

    def frequencies(self, values: Sequence[float]) -> torch.Tensor:
        if (key := tuple(values)) not in self._frequencies:
            self._frequencies[key] = torch.tensor(key, device=self._device)
        return self._frequencies[key]


class CudaOps(TorchOps):
    """For any rows that have been laid out with these sizes. The residual stream is fp32; products are not."""

    def __init__(
        self, sizes: Sizes, cache: torch.Tensor, tiling: Tiling, constants: Constants, *, row_invariant: bool
    ) -> None:
        outputs, lists = sizes.starts
        self.layout = torch.zeros(lists + sizes.lists, dtype=torch.int32, device=cache.device)
        self.late_rows: CudaOps | None = None
        self._records, self._lists = self.layout[: sizes.rows * len(Field)].view(sizes.rows, -1), self.layout[lists:]
        tokens, positions = self._records[:, Field.TOKEN], self._records[:, Field.POSITION]
        wanted = self.layout[outputs:][: sizes.outputs]
        super().__init__(cache.shape[-2], cache.shape[-1], tokens, positions, wanted, None, Pointwise())
        self._cache = cache
        self._tiling = tiling
        self._constants = constants
        self._product = linear.linear if row_invariant else functional.linear

    def bring(self, vectors: torch.Tensor) -> None:
        """Give the rows their vectors. Padding keeps earlier ones, or zeros."""
        if self._vectors is None:
            self._vectors = self._cache.new_zeros((len(self._records), vectors.shape[1]), dtype=torch.float32)
        self._vectors[: len(vectors)].copy_(vectors, non_blocking=True)

    def late(self) -> "CudaOps":
        assert self.late_rows
        return self.late_rows

    def normalise(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return pointwise.normalise(x, self._constants.norm(norm), torch.float32)

    def linear(
        self, x: torch.Tensor, matrix: TorchMatrix, *, norm: Norm | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        dtype = matrix.weight.dtype
        x = pointwise.normalise(x, self._constants.norm(norm), dtype) if norm else x.to(dtype)
        y = self._product(x, matrix.weight, None if matrix.bias is None else matrix.bias.to(dtype))
        if matrix.gated:
            y = pointwise.gate(y)
        return y if residual is None else y + residual

    def attention(
        self, qkv: torch.Tensor, rotation: torch.Tensor, layer: int, query_norm: Norm | None, key_norm: Norm | None
    ) -> torch.Tensor:
        queries = self._turn_and_write(qkv, rotation, layer, query_norm, key_norm)
        return attention.attend(queries, self._cache[layer], self._records, self._lists, self._tiling, qkv.dtype)

    def remember(self, keys_values: torch.Tensor, rotation: torch.Tensor, layer: int, key_norm: Norm | None) -> None:
        self._turn_and_write(keys_values, rotation, layer, None, key_norm)

    def _turn_and_write(self, x: torch.Tensor, rotation: torch.Tensor, layer: int, *norms: Norm | None) -> torch.Tensor:
        query_norm, key_norm = (self._constants.norm(norm) if norm else None for norm in norms)
        return heads.turn_and_write(x, rotation, query_norm, key_norm, self._cache[layer], self._records)

    def _frequencies(self, values: Sequence[float]) -> torch.Tensor:
        return self._constants.frequencies(values)
