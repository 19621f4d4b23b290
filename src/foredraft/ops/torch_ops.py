"""The operations in plain, differentiable PyTorch, over any view of the keys and values."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from foredraft.ops.backend import Norm, QuantizedRows


class TorchMatrix:
    def __init__(self, weight: torch.Tensor, gated: bool = False, bias: torch.Tensor | None = None) -> None:
        self.weight = weight
        self.gated = gated
        self.bias = bias
        self.nbytes = weight.nbytes

    def load(self, first_row: int, rows: torch.Tensor | QuantizedRows) -> None:
        assert isinstance(rows, torch.Tensor)
        self.weight[first_row : first_row + len(rows)] = rows.to(self.weight.device)

    def load_bias(self, bias: torch.Tensor) -> None:
        self.bias = bias.to(self.weight.device, torch.float32)


class Pointwise:
    """What lies between matrix products. It computes in fp32, and gives its results in the products' type."""

    def __init__(self, dtype: torch.dtype = torch.float32, *, fused: bool = False) -> None:
        """Fusing needs a compiler, and takes about half a minute when each function is first used."""
        self.dtype = dtype
        self._normalise, self._turn, self.gate = _normalise, _turn, _gate
        if fused:
            self._normalise = torch.compile(_normalise, dynamic=True)
            self._turn = torch.compile(_turn, dynamic=True)
            self.gate = torch.compile(_gate, dynamic=True)

    def normalise(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        return x if norm is None else self._normalise(x, norm.weight, norm.eps, self.dtype)

    def turn(self, heads: torch.Tensor, norm: Norm | None, rotation: torch.Tensor) -> torch.Tensor:
        """Normalise heads and apply RoPE."""
        return self._turn(heads, norm.weight if norm else None, norm.eps if norm else 0, rotation, self.dtype)


class TorchOps:
    """For rows that attend, a subclass says where keys and values go, and which of them each row sees."""

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        outputs: torch.Tensor,
        vectors: torch.Tensor | None,
        pointwise: Pointwise,
    ) -> None:
        self.pointwise = pointwise
        self._kv_heads = kv_heads
        self._head_dim = head_dim
        self._tokens = tokens
        self._positions = positions
        self._outputs = outputs
        self._vectors = vectors

    def late(self) -> "TorchOps":
        raise NotImplementedError

    def embed(self, table: TorchMatrix) -> torch.Tensor:
        return table.weight[self._tokens].float()

    def vectors(self, width: int) -> torch.Tensor:
        assert self._vectors is not None
        return self._vectors.view(len(self._positions), width)

    def rotation(self, frequencies: Sequence[float]) -> torch.Tensor:
        angles = torch.outer(self._positions.float(), self._frequencies(frequencies))
        return torch.cat([angles.cos(), angles.sin()], -1)

    def normalise(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return self.pointwise.normalise(x, norm)

    def silu(self, x: torch.Tensor) -> torch.Tensor:
        return functional.silu(x)

    def linear(
        self, x: torch.Tensor, matrix: TorchMatrix, *, norm: Norm | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        dtype = self.pointwise.dtype
        bias = None if matrix.bias is None else matrix.bias.to(dtype)
        y = functional.linear(self.pointwise.normalise(x, norm).to(dtype), matrix.weight.to(dtype), bias)
        if matrix.gated:
            y = self.pointwise.gate(y)
        return y if residual is None else y + residual

    def attention(
        self, qkv: torch.Tensor, rotation: torch.Tensor, layer: int, query_norm: Norm | None, key_norm: Norm | None
    ) -> torch.Tensor:
        width = 2 * self._kv_heads * self._head_dim
        queries, keys_values = qkv.split([qkv.shape[1] - width, width], 1)
        self.remember(keys_values, rotation, layer, key_norm)
        queries = self.pointwise.turn(queries.unflatten(1, (-1, self._head_dim)), query_norm, rotation)
        return self._attend(layer, queries.unflatten(1, (self._kv_heads, -1)))

    def remember(self, keys_values: torch.Tensor, rotation: torch.Tensor, layer: int, key_norm: Norm | None) -> None:
        keys, values = keys_values.unflatten(1, (2, self._kv_heads, self._head_dim)).unbind(1)
        self._write(layer, self.pointwise.turn(keys, key_norm, rotation), values)

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts), 1)

    def stack(self, x: torch.Tensor, late: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, late])

    def unstack(self, both: torch.Tensor, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return both[: len(like)], both[len(like) :]

    def select(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self._outputs)

    def _frequencies(self, values: Sequence[float]) -> torch.Tensor:
        return torch.tensor(values, device=self._positions.device)

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Each is [rows, kv heads, head_dim]."""
        raise NotImplementedError

    def _attend(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        """From [rows, kv heads, group, head_dim] to [rows, heads * head_dim]."""
        raise NotImplementedError


def _normalise(x: torch.Tensor, weight: torch.Tensor, eps: float, dtype: torch.dtype) -> torch.Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight.to(x.device, torch.float32), eps).to(dtype)


def _turn(
    heads: torch.Tensor, weight: torch.Tensor | None, eps: float, rotation: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    cos, sin = rotation[:, None].chunk(2, -1)
    first, second = (heads if weight is None else _normalise(heads, weight, eps, torch.float32)).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(dtype)


def _gate(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up
