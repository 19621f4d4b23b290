"""The operations of a pass on the GPU. They see only tensors that are already there, so a graph can capture them."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from foredraft.ops.cuda.kernels import attention, heads, linear, pointwise
from foredraft.ops.cuda.layout import Field, Sizes, Tiling
from foredraft.ops.protocol import Activation, CacheSpec, Floats, Norm
from foredraft.ops.reference.ops import Pointwise, TorchMatrix, TorchOps


class Constants:
    """The device's copies of what a model keeps on the host. They are made in its first pass, before any capture."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._norms: dict[int, tuple[Norm, Norm]] = {}
        self._frequencies: dict[tuple[float, ...], torch.Tensor] = {}
        self._kernels: dict[int, tuple[Floats, torch.Tensor]] = {}

    def norm(self, norm: Norm) -> Norm:
        if id(norm) not in self._norms:
            self._norms[id(norm)] = norm, Norm(torch.as_tensor(norm.weight).to(self._device, torch.float32), norm.eps)
        return self._norms[id(norm)][1]

    def frequencies(self, values: Sequence[float]) -> torch.Tensor:
        if (key := tuple(values)) not in self._frequencies:
            self._frequencies[key] = torch.tensor(key, device=self._device)
        return self._frequencies[key]

    def kernel(self, kernel: Floats) -> torch.Tensor:
        if id(kernel) not in self._kernels:
            self._kernels[id(kernel)] = kernel, torch.from_numpy(kernel).to(self._device)
        return self._kernels[id(kernel)][1]


class CudaOps(TorchOps):
    """For any rows that have been laid out with these sizes. The residual stream is fp32; products are not."""

    def __init__(
        self,
        sizes: Sizes,
        spec: CacheSpec,
        cache: torch.Tensor,
        tiling: Tiling,
        constants: Constants,
        *,
        row_invariant: bool,
    ) -> None:
        outputs, lists = sizes.starts
        self.layout = torch.zeros(lists + sizes.lists, dtype=torch.int32, device=cache.device)
        self.aux_ops: CudaOps | None = None
        self._records, self._lists = self.layout[: sizes.rows * len(Field)].view(sizes.rows, -1), self.layout[lists:]
        tokens, positions = self._records[:, Field.TOKEN], self._records[:, Field.POSITION]
        wanted = self.layout[outputs:][: sizes.outputs]
        super().__init__(spec, tokens, positions, wanted, None, Pointwise())
        self._cache = cache
        self._tiling = tiling
        self._constants = constants
        self._product = linear.linear if row_invariant else functional.linear

    def bring(self, input_embeds: torch.Tensor) -> None:
        """Give the rows their vectors. Padding keeps earlier ones, or zeros."""
        if self._input_embeds is None:
            self._input_embeds = self._cache.new_zeros((len(self._records), input_embeds.shape[1]), dtype=torch.float32)
        self._input_embeds[: len(input_embeds)].copy_(input_embeds, non_blocking=True)

    def aux_rows(self) -> "CudaOps":
        assert self.aux_ops
        return self.aux_ops

    def rms_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return pointwise.rms_norm(x, self._constants.norm(norm), torch.float32)

    def scale(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        return x.float() * factor

    def linear(
        self,
        x: torch.Tensor,
        matrix: TorchMatrix,
        *,
        norm: Norm | None = None,
        residual: torch.Tensor | None = None,
        activation: Activation = "silu",
    ) -> torch.Tensor:
        dtype = matrix.weight.dtype
        x = pointwise.rms_norm(x, self._constants.norm(norm), dtype) if norm else x.to(dtype)
        y = self._product(x, matrix.weight, None if matrix.bias is None else matrix.bias.to(dtype))
        if matrix.gated:
            y = pointwise.gate(y, activation)
        return y if residual is None else y + residual

    def attention(
        self,
        qkv: torch.Tensor,
        rope_table: torch.Tensor,
        layer: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
        scale: float,
    ) -> torch.Tensor:
        queries = self._apply_rope_and_write_kv(qkv, rope_table, layer, query_norm, key_norm)
        return attention.attend(queries, self._cache[layer], self._records, self._lists, self._tiling, qkv.dtype, scale)

    def write_kv(self, keys_values: torch.Tensor, rope_table: torch.Tensor, layer: int, key_norm: Norm | None) -> None:
        self._apply_rope_and_write_kv(keys_values, rope_table, layer, None, key_norm)

    def _apply_rope_and_write_kv(
        self, x: torch.Tensor, rope_table: torch.Tensor, layer: int, *norms: Norm | None
    ) -> torch.Tensor:
        query_norm, key_norm = (self._constants.norm(norm) if norm else None for norm in norms)
        return heads.apply_rope_and_write_kv(x, rope_table, query_norm, key_norm, self._cache[layer], self._records)

    def _frequencies(self, values: Sequence[float]) -> torch.Tensor:
        return self._constants.frequencies(values)

    def _kernel(self, kernel: Floats) -> torch.Tensor:
        return self._constants.kernel(kernel)

    def _sequence_ids(self) -> torch.Tensor:
        return self._records[:, Field.TABLE]
