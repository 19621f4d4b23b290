"""The operations of a forward pass on the GPU. They read only device memory, so a CUDA graph can capture them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from foredraft.ops.arrays import Floats
from foredraft.ops.cache_spec import RecurrentCache
from foredraft.ops.cuda import tiles
from foredraft.ops.cuda.kernels import attention, dequantize, experts, heads, linear, pointwise, recurrent
from foredraft.ops.cuda.layout.attention import AttentionPlan, chunk_borders
from foredraft.ops.cuda.layout.plans import Plans
from foredraft.ops.cuda.matrix import CudaMatrix, QuantizedMatrix
from foredraft.ops.cuda.store import CudaStore
from foredraft.ops.protocol import PLAIN_ATTENTION, Activation, AttentionOptions, DeltaRule, Norm, Routing
from foredraft.ops.reference.ops import Pointwise, TorchOps
from foredraft.ops.row_arrays import RowArrays

_CUBLAS_ROWS = 64  # Beyond this many rows, cuBLAS multiplies bf16 faster.


class Constants:
    """The device's copies of the small arrays that a model has on the host, such as its norms' weights.

    A capture cannot upload anything, so each copy is made during the ordinary run that precedes it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[object, tuple[object, Any]] = {}  # The original is kept so that its id is not reused.

    def array(self, values: NDArray[Any]) -> torch.Tensor:
        if id(values) not in self._copies:
            self._copies[id(values)] = values, self._upload(values)
        copy: torch.Tensor = self._copies[id(values)][1]
        return copy

    def frequencies(self, values: Sequence[float]) -> torch.Tensor:
        if (key := tuple(values)) not in self._copies:
            self._copies[key] = None, self._upload(np.array(key))
        copy: torch.Tensor = self._copies[key][1]
        return copy

    def norm(self, norm: Norm, feeds: CudaMatrix | None = None) -> Norm:
        if (key := (id(norm), id(feeds.input_scales if feeds else None))) not in self._copies:
            weight = (feeds.unfolded(norm) if feeds else norm).weight
            self._copies[key] = (norm, feeds), Norm(self._upload(weight), norm.eps)
        copy: Norm = self._copies[key][1]
        return copy

    def _upload(self, values: NDArray[Any]) -> torch.Tensor:
        dtype = np.int32 if values.dtype.kind == "i" else np.float32
        return torch.from_numpy(np.array(values, dtype, order="C")).to(self._device)


class CudaOps(TorchOps):
    """The operations of one pass, whose rows are on the device. It inherits those that only copy.

    The residual stream is fp32. The input of a matrix product is rounded to the matrix's `input_dtype`.
    """

    def __init__(
        self, rows: RowArrays, arrivals: torch.Tensor, store: CudaStore, constants: Constants, *, row_invariant: bool
    ) -> None:
        """`arrivals` is the stream's scratch memory for `linear.linear`."""
        super().__init__(store.spec, rows.tokens, rows.positions, rows.outputs, rows.input_embeds, Pointwise())
        self._plans, self._sequences, self._arrivals = Plans(rows), rows.sequences, arrivals
        aux_rows = rows.aux_rows
        self._aux_ops = aux_rows and CudaOps(aux_rows, arrivals, store, constants, row_invariant=row_invariant)
        self._store = store
        self._constants = constants
        self._row_invariant = row_invariant
        self._latest: tuple[torch.Tensor, Norm | None, pointwise.Staged] | None = None

    def aux_rows(self) -> "CudaOps":
        assert self._aux_ops
        return self._aux_ops

    def embed(self, table: Any) -> torch.Tensor:
        return dequantize.look_up(table, self._tokens) if isinstance(table, QuantizedMatrix) else super().embed(table)

    def rms_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return pointwise.stage(x, self._constants.norm(norm), torch.float32, x.shape[1]).values

    def silu(self, x: torch.Tensor) -> torch.Tensor:
        return pointwise.apply("silu", x)

    def scale(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        return pointwise.apply("scale", x, factor=factor)

    def add(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return pointwise.apply("add", x, y)

    def soft_cap(self, x: torch.Tensor, cap: float) -> torch.Tensor:
        return pointwise.apply("soft_cap", x, factor=cap)

    def gate(self, x: torch.Tensor, gates: torch.Tensor, activation: Activation) -> torch.Tensor:
        return pointwise.apply(activation, gates, x)

    def linear(
        self,
        x: torch.Tensor,
        matrix: Any,
        *,
        norm: Norm | None = None,
        residual: torch.Tensor | None = None,
        activation: Activation = "silu",
    ) -> torch.Tensor:
        staged = self._stage(x, matrix, norm)
        if self._row_invariant or len(x) <= _CUBLAS_ROWS or matrix.input_dtype != torch.bfloat16:
            residual = None if residual is None else residual.contiguous()
            return linear.linear(staged, matrix, self._arrivals, activation=activation, residual=residual)
        y = functional.linear(staged.values, matrix.weight, None if matrix.bias is None else matrix.bias.bfloat16())
        y = pointwise.apply(activation, y[:, 0::2], y[:, 1::2], dtype=y.dtype) if matrix.gated else y
        return self.add(y, residual) if residual is not None else y if matrix.gated else y.float()

    def linear_blocks(self, x: torch.Tensor, matrix: Any, most: int) -> torch.Tensor:
        return linear.linear(self._stage(x, matrix), matrix, self._arrivals, blocks=self._plans.blocks(most))

    def experts(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        gate_up: Any,
        down: Any,
        *,
        norm: Norm,
        activation: Activation,
        routing: Routing,
    ) -> torch.Tensor:
        (rows, count), top_k, arrivals = router_logits.shape, routing.top_k, self._arrivals
        shared, mean_rows = tiles.shared_bytes(x.device), rows * top_k // count
        products = (linear.product_of(matrix, count, top_k) for matrix in (gate_up, down))
        job_rows = min(tiles.choose_tile(product, mean_rows, shared).rows for product in products)
        scales = None if routing.scales is None else self._constants.array(routing.scales)
        jobs, weights = experts.route(router_logits, scales, top_k, job_rows, renormalize=routing.renormalize)
        inner = linear.linear(self._stage(x, gate_up, norm), gate_up, arrivals, activation=activation, jobs=jobs)
        return experts.combine(linear.linear(self._stage(inner, down), down, arrivals, jobs=jobs), weights)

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
        queries, plan = self._apply_rope_and_write_kv(qkv, rope_table, layer, query_norm, key_norm, options)
        window, cache = self._attention_cache(layer).window, self._store.entries[layer]
        borders = self._constants.array(chunk_borders(window))
        sinks = None if options.sinks is None else self._constants.array(options.sinks)
        # The result has the type that the latest matrix took, so the output projection need not convert it.
        dtype = self._latest[2].values.dtype if self._latest else torch.float32
        return attention.attend(queries, cache, plan, borders, sinks, scale, dtype, windowed=bool(window))

    def write_kv(self, keys_values: torch.Tensor, rope_table: torch.Tensor, layer: int, key_norm: Norm | None) -> None:
        self._apply_rope_and_write_kv(keys_values, rope_table, layer, None, key_norm, PLAIN_ATTENTION)

    def short_conv(self, x: torch.Tensor, layer: int, kernel: Floats) -> torch.Tensor:
        taps = self._plans.taps(self._taps(layer))
        return recurrent.short_conv(x, self._store.entries[layer].values, taps, self._constants.array(kernel))

    def gated_delta(self, mixed: torch.Tensor, controls: torch.Tensor, layer: int, rule: DeltaRule) -> torch.Tensor:
        arrays = recurrent.DeltaConstants(*map(self._constants.array, (rule.kernel, rule.rates, rule.dt_bias)))
        inputs, gates = mixed.tensor_split([rule.kernel.shape[1]], 1)
        cache, plan = (
            (self._store.entries[layer].values, self._store.states[layer]),
            self._plans.scan(self._taps(layer)),
        )
        read = recurrent.gated_delta(inputs, controls, *cache, plan, arrays, rule.key_heads, tiled=rule.tiled)
        return self.gate(self.rms_norm(read, rule.norm).view(gates.shape), gates, "silu")

    def _stage(self, x: torch.Tensor, matrix: CudaMatrix, norm: Norm | None = None) -> pointwise.Staged:
        """Matrices that read the same input one after another, as a file's mixed types do, share its staging."""
        norm, latest = norm and self._constants.norm(norm, matrix), self._latest
        if not (latest and latest[0] is x and latest[1] is norm and _suits(latest[2].values, matrix)):
            latest = self._latest = x, norm, pointwise.stage(x, norm, matrix.input_dtype, matrix.padded_inputs)
        return latest[2]

    def _apply_rope_and_write_kv(
        self,
        x: torch.Tensor,
        rope_table: torch.Tensor,
        layer: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
        options: AttentionOptions,
    ) -> tuple[torch.Tensor, AttentionPlan]:
        norms = [norm and self._constants.norm(norm) for norm in (query_norm, key_norm, options.value_norm)]
        plan = self._plans.attention(self._attention_cache(layer).window, outputs_only=options.outputs_only)
        cache = self._store.entries[layer]
        return heads.apply_rope_and_write_kv(x, rope_table, norms, cache, plan.records, options), plan

    def _taps(self, layer: int) -> int:
        cache = self._cache_spec[layer]
        assert isinstance(cache, RecurrentCache)
        return cache.window

    def _frequencies(self, values: Sequence[float]) -> torch.Tensor:
        return self._constants.frequencies(values)

    def _kernel(self, kernel: Floats) -> torch.Tensor:
        return self._constants.array(kernel)

    def _sequence_ids(self) -> torch.Tensor:
        sequences: torch.Tensor = self._sequences
        return sequences


def _suits(values: torch.Tensor, matrix: CudaMatrix) -> bool:
    return values.dtype == matrix.input_dtype and values.shape[1] == matrix.padded_inputs
