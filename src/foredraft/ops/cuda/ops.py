"""The operations of a forward pass on the GPU. They read only device memory, so a CUDA graph can capture them."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from foredraft.ops.cache_spec import CacheSpec
from foredraft.ops.cuda.kernels import attention, heads, linear, pointwise
from foredraft.ops.cuda.layout import Field, Sizes, Tiling
from foredraft.ops.protocol import PLAIN_ATTENTION, Activation, AttentionOptions, Floats, Norm
from foredraft.ops.reference.ops import Pointwise, TorchMatrix, TorchOps


class Constants:
    """The device's copies of the norm weights, RoPE frequencies and convolution kernels that a model has on the host.

    A capture cannot upload anything, so each copy is made during the ordinary run that precedes it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._norms: dict[int, tuple[Norm, Norm]] = {}  # The original is kept so that its id is not reused.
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
    """The operations for whichever pass has been copied into `layout`, a static buffer for passes of these `sizes`.

    The residual stream is fp32. The input of a matrix product is rounded to the type of its weights.
    """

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
        self.layout = torch.zeros(sizes.starts[-1] + sizes.lists, dtype=torch.int32, device=cache.device)
        self.aux_ops: CudaOps | None = None
        self._records, self._splits, outputs, self._lists = sizes.sections(self.layout)
        tokens, positions = self._records[:, Field.TOKEN], self._records[:, Field.POSITION]
        super().__init__(spec, tokens, positions, outputs, None, Pointwise())
        self._cache = cache
        self._tiling = tiling
        self._constants = constants
        self._row_invariant = row_invariant
        # Attention gives its result in the type of the latest matrix, so the output projection need not convert it.
        self._weight_dtype = torch.float32

    def load_input_embeds(self, input_embeds: torch.Tensor) -> None:
        """Copy [rows, width] into a static buffer. Rows of padding keep zeros, or the values of an earlier pass."""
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
        dtype = self._weight_dtype = matrix.weight.dtype
        x = pointwise.rms_norm(x, self._constants.norm(norm), dtype) if norm else x.to(dtype)
        if self._row_invariant or len(x) <= linear.MAX_FAST_ROWS:
            gate = activation if matrix.gated else None
            return linear.linear(x, matrix.weight, matrix.bias, gate, residual, row_invariant=self._row_invariant)
        y = functional.linear(x, matrix.weight, None if matrix.bias is None else matrix.bias.to(dtype))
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
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> torch.Tensor:
        queries = self._apply_rope_and_write_kv(qkv, rope_table, layer, query_norm, key_norm)
        sections = self._records, self._splits, self._lists
        return attention.attend(queries, self._cache[layer], *sections, self._tiling, self._weight_dtype, scale)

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
        return self._records[:, Field.PAGE_TABLE]
