"""The operations in plain, differentiable PyTorch, over any view of the keys and values."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.nn import functional

from foredraft.ops.arrays import Floats
from foredraft.ops.cache_spec import CacheSpec, LayerCache
from foredraft.ops.dtype import DType, Tensor
from foredraft.ops.protocol import PLAIN_ATTENTION, Activation, AttentionOptions, DeltaRule, Norm, Routing

TORCH_DTYPES = {DType.BF16: torch.bfloat16, DType.F16: torch.float16, DType.F32: torch.float32}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def to_torch(floats: Tensor) -> torch.Tensor:
    """A tensor of the same type on the same memory. `torch.from_numpy` does not know bfloat16."""
    return torch.from_numpy(np.ascontiguousarray(floats).view(np.uint8)).view(TORCH_DTYPES[DType.of(floats)])


class TorchMatrix:
    def __init__(self, weight: torch.Tensor, gated: bool = False, bias: torch.Tensor | None = None) -> None:
        self.weight = weight
        self.gated = gated
        self.bias = bias
        self.nbytes = weight.nbytes

    def load(self, first_row: int, rows: Tensor) -> None:
        self.weight[first_row : first_row + len(rows)] = to_torch(rows).to(self.weight.device)

    def load_bias(self, bias: Floats) -> None:
        self.bias = to_torch(bias).to(self.weight.device)

    def some_rows(self, rows: torch.Tensor | slice) -> "TorchMatrix":
        return TorchMatrix(self.weight[rows], bias=None if self.bias is None else self.bias[rows])

    def share(self, index: int, count: int) -> "TorchMatrix":
        """One of `count` equal runs of rows, without the gating."""
        size = len(self.weight) // count
        return self.some_rows(slice(index * size, (index + 1) * size))


class Pointwise:
    """The operations between matrix products. They compute in fp32, and give their results in the products' type."""

    def __init__(self, dtype: torch.dtype = torch.float32, *, fused: bool = False) -> None:
        """Fusing needs a compiler, and takes about half a minute when each function is first used."""
        self.dtype = dtype
        self._fused = fused
        self._rms_norm, self._apply_rope, self.gate = self.fuse(_rms_norm), self.fuse(_apply_rope), self.fuse(_gate)

    def fuse(self, function: _Function) -> _Function:
        """The function with its arithmetic compiled into few kernels, if this instance fuses."""
        return cast(_Function, _compiled(function)) if self._fused else function

    def rms_norm(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        return x if norm is None else self._rms_norm(x, torch.as_tensor(norm.weight), norm.eps, self.dtype)

    def apply_rope(self, heads: torch.Tensor, norm: Norm | None, rope_table: torch.Tensor) -> torch.Tensor:
        """Normalise heads and apply RoPE."""
        weight, eps = (torch.as_tensor(norm.weight), norm.eps) if norm else (None, 0)
        return self._apply_rope(heads, weight, eps, rope_table, self.dtype)


class TorchOps:
    """For rows that attend, a subclass says where keys and values go, and which of them each row sees."""

    def __init__(
        self,
        cache_spec: CacheSpec,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        outputs: torch.Tensor,
        input_embeds: torch.Tensor | None,
        pointwise: Pointwise,
    ) -> None:
        self.pointwise = pointwise
        self._cache_spec = cache_spec
        self._tokens = tokens
        self._positions = positions
        self._outputs = outputs
        self._input_embeds = input_embeds

    def aux_rows(self) -> "TorchOps":
        raise NotImplementedError

    def embed(self, table: TorchMatrix) -> torch.Tensor:
        return table.weight[self._tokens].float()

    def input_embeds(self, width: int) -> torch.Tensor:
        assert self._input_embeds is not None
        return self._input_embeds.view(len(self._positions), width)

    def rope_table(self, frequencies: Sequence[float], factor: float = 1.0) -> torch.Tensor:
        angles = torch.outer(self._positions.float(), self._frequencies(frequencies))
        return torch.cat([angles.cos(), angles.sin()], -1) * factor

    def rms_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return self.pointwise.rms_norm(x, norm)

    def silu(self, x: torch.Tensor) -> torch.Tensor:
        return functional.silu(x)

    def scale(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        return x * factor

    def add(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x + y

    def soft_cap(self, x: torch.Tensor, cap: float) -> torch.Tensor:
        return cap * torch.tanh(x / cap)

    def gate(self, x: torch.Tensor, gates: torch.Tensor, activation: Activation) -> torch.Tensor:
        return _apply_gate(gates, x, activation)

    def convolve(self, x: torch.Tensor, offsets: torch.Tensor, kernel: Floats) -> torch.Tensor:
        def earlier(values: torch.Tensor, tap: int) -> torch.Tensor:
            return torch.cat([values.new_full((tap, *values.shape[1:]), -1), values])[: len(values)]

        offsets, sequences = offsets.unflatten(1, (len(kernel), -1, 1)), self._sequence_ids()
        weights = (self._kernel(kernel).unflatten(1, (offsets.shape[2], -1)) + offsets).flatten(2)
        y: torch.Tensor = weights[:, 0] * x
        for tap in range(1, len(kernel)):
            follows = (earlier(sequences, tap) == sequences) & (earlier(self._positions, tap) == self._positions - tap)
            y = y + torch.where(follows[:, None], weights[:, tap] * earlier(x, tap), 0)
        return y

    def linear(
        self,
        x: torch.Tensor,
        matrix: TorchMatrix,
        *,
        norm: Norm | None = None,
        residual: torch.Tensor | None = None,
        activation: Activation = "silu",
    ) -> torch.Tensor:
        y = self._multiply(self.pointwise.rms_norm(x, norm), matrix)
        if matrix.gated:
            y = self.pointwise.gate(y, activation)
        return y if residual is None else y + residual

    def linear_blocks(self, x: torch.Tensor, matrix: TorchMatrix, most: int) -> torch.Tensor:
        raise NotImplementedError

    def experts(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        gate_up: TorchMatrix,
        down: TorchMatrix,
        *,
        norm: Norm,
        activation: Activation,
        routing: Routing,
    ) -> torch.Tensor:
        best, chosen = router_logits.float().topk(routing.top_k)
        weights = best.softmax(1) if routing.renormalize else router_logits.float().softmax(1).gather(1, chosen)
        if routing.scales is not None:
            weights = weights * self._kernel(routing.scales)[chosen]
        return self._mix_experts(self.rms_norm(x, norm), chosen, weights, gate_up, down, activation)

    def _mix_experts(
        self,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        gate_up: TorchMatrix,
        down: TorchMatrix,
        activation: Activation,
    ) -> torch.Tensor:
        """The outputs of each row's `chosen` experts [rows, top_k], summed with these `weights`."""
        y, count = torch.zeros_like(x, dtype=torch.float32), len(down.weight) // x.shape[1]
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, ranks = torch.where(chosen == expert)
            gate, up = (self.linear(x[rows], gate_up.share(index, 2 * count)) for index in (expert, count + expert))
            result = self.linear(self.gate(up, gate, activation), down.share(expert, count))
            y = y.index_add(0, rows, result * weights[rows, ranks, None])
        return y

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
        shape, queries = self._attention_cache(layer), qkv
        if options.writes:
            width = 2 * shape.kv_heads * shape.head_dim
            queries, keys_values = qkv.split([qkv.shape[1] - width, width], 1)
            self._store_heads(keys_values, rope_table, layer, key_norm, options.value_norm)
        heads = queries.shape[1] // shape.head_dim
        queries = self.pointwise.apply_rope(queries.unflatten(1, (heads, shape.head_dim)), query_norm, rope_table)
        if options.growth:
            positions = self.gather_output_rows(self._positions) if options.outputs_only else self._positions
            queries = queries * (1 + options.growth * torch.log1p(positions // options.growth_period))[:, None, None]
            queries = queries.to(self.pointwise.dtype)
        return self._attend(layer, queries.unflatten(1, (shape.kv_heads, heads // shape.kv_heads)), scale, options)

    def write_kv(self, keys_values: torch.Tensor, rope_table: torch.Tensor, layer: int, key_norm: Norm | None) -> None:
        self._store_heads(keys_values, rope_table, layer, key_norm, None)

    def _store_heads(
        self,
        keys_values: torch.Tensor,
        rope_table: torch.Tensor,
        layer: int,
        key_norm: Norm | None,
        value_norm: Norm | None,
    ) -> None:
        shape, pointwise = self._attention_cache(layer), self.pointwise
        keys, values = keys_values.unflatten(1, (2, shape.kv_heads, shape.head_dim)).unbind(1)
        self._write(layer, pointwise.apply_rope(keys, key_norm, rope_table), pointwise.rms_norm(values, value_norm))

    def short_conv(self, x: torch.Tensor, layer: int, kernel: Floats) -> torch.Tensor:
        raise NotImplementedError

    def gated_delta(self, mixed: torch.Tensor, controls: torch.Tensor, layer: int, rule: DeltaRule) -> torch.Tensor:
        raise NotImplementedError

    def concat(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts), 1)

    def columns(self, x: torch.Tensor, first: int, width: int) -> torch.Tensor:
        return x[:, first : first + width]

    def stack(self, x: torch.Tensor, aux_rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, aux_rows])

    def unstack(self, both: torch.Tensor, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return both[: len(like)], both[len(like) :]

    def gather_output_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self._outputs)

    def _multiply(self, x: torch.Tensor, matrix: TorchMatrix) -> torch.Tensor:
        dtype = self.pointwise.dtype
        bias = None if matrix.bias is None else matrix.bias.to(dtype)
        return functional.linear(x.to(dtype), matrix.weight.to(dtype), bias)

    def _attention_cache(self, layer: int) -> LayerCache:
        shape = self._cache_spec[layer]
        assert isinstance(shape, LayerCache)
        return shape

    def _frequencies(self, values: Sequence[float]) -> torch.Tensor:
        return _constant(tuple(values), self._positions.device)

    def _kernel(self, kernel: Floats) -> torch.Tensor:
        return torch.as_tensor(kernel).to(self._positions.device)

    def _sequence_ids(self) -> torch.Tensor:
        """[rows]: a number of at least 0 that only the rows of one sequence share."""
        raise NotImplementedError

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Each is [rows, kv heads, head_dim]."""
        raise NotImplementedError

    def _attend(self, layer: int, queries: torch.Tensor, scale: float, options: AttentionOptions) -> torch.Tensor:
        """From [rows, kv heads, group, head_dim] to [rows, heads * head_dim]."""
        raise NotImplementedError


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


@cache
def _constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Each upload would wait for the device."""
    return torch.tensor(values, device=device)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, dtype: torch.dtype) -> torch.Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight.to(x.device, torch.float32), eps).to(dtype)


def _apply_rope(
    heads: torch.Tensor, weight: torch.Tensor | None, eps: float, rope_table: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    cos, sin = rope_table[:, None].chunk(2, -1)
    heads = heads if weight is None else _rms_norm(heads, weight, eps, torch.float32)
    first, second = heads[..., : rope_table.shape[1]].chunk(2, -1)
    rest = heads[..., rope_table.shape[1] :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(dtype)


def _gate(both: torch.Tensor, activation: Activation) -> torch.Tensor:
    gate, up = both.chunk(2, -1)
    return _apply_gate(gate, up, activation)


def _apply_gate(gate: torch.Tensor, value: torch.Tensor, activation: Activation) -> torch.Tensor:
    match activation:
        case "silu":
            return functional.silu(gate) * value
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * value
        case "sigmoid":
            return gate.sigmoid() * value
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (value.clamp(-7, 7) + 1)
