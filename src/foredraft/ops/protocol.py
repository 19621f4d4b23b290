"""What a back end provides. The reference back end is the specification of each operation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.ops.logits import Floats as Floats
from foredraft.ops.logits import Logits, Ranking
from foredraft.ops.rows import Rows
from foredraft.params import Quantization as Quantization

Value = TypeVar("Value")
Storage = torch.dtype | Quantization
"""How a matrix holds its weights."""


@dataclass(frozen=True)
class QuantizedRows:
    """Weights that are quantised already: each is its value times the scale of its group of 32."""

    values: NDArray[np.int8]
    """[rows, inputs]. Those of int4 run from -8 to 7."""
    scales: NDArray[np.float16]
    """[rows, inputs / 32]"""


@dataclass(frozen=True)
class Norm:
    """An RMSNorm."""

    weight: torch.Tensor
    eps: float


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_dim: int


class Matrix(Protocol):
    """A linear layer's weights in the back end's own layout, filled piece by piece."""

    def load(self, first_row: int, rows: torch.Tensor | QuantizedRows) -> None:
        """A quantised matrix quantises floats. No other takes `QuantizedRows`."""

    def load_bias(self, bias: torch.Tensor) -> None: ...

    @property
    def nbytes(self) -> int: ...


class KVStore(Protocol):
    """The keys and values of every layer, in pages."""

    def copy(self, sources: Sequence[int], destinations: Sequence[int], /) -> None:
        """Copy slots of the whole store (see `rows.locate`). No slot is a source after it was a destination."""


class Ops(Protocol[Value]):
    """The operations of one pass. A value is [rows, width], or a stand-in for that while recording.

    Each `Any` is a matrix made by the same back end.
    """

    def aux_rows(self) -> "Ops[Value]":
        """The same operations on the pass's late rows."""

    def embed(self, table: Any) -> Value:
        """The table's row for each token."""

    def input_embeds(self, width: int) -> Value:
        """The vector that each row brought."""

    def rope_table(self, frequencies: Sequence[float]) -> Value:
        """RoPE's cosines and then its sines, for each row's position."""

    def rms_norm(self, x: Value, norm: Norm) -> Value:
        """For a value that is needed apart from a linear layer."""

    def silu(self, x: Value) -> Value: ...

    def linear(self, x: Value, matrix: Any, *, norm: Norm | None = None, residual: Value | None = None) -> Value:
        """residual + matrix(norm(x)). A gated matrix gives silu(gate(x)) * up(x)."""

    def attention(
        self, qkv: Value, rope_table: Value, layer: int, query_norm: Norm | None, key_norm: Norm | None
    ) -> Value:
        """Normalise and rotate the heads, write keys and values to the cache, and attend as the rows say."""

    def write_kv(self, keys_values: Value, rope_table: Value, layer: int, key_norm: Norm | None) -> None:
        """Write keys and values to the cache as `attention` does, for rows that have no queries."""

    def concat(self, parts: Sequence[Value]) -> Value:
        """The values side by side."""

    def stack(self, x: Value, aux_rows: Value) -> Value:
        """Ordinary rows above late ones, so that a linear layer reads its weights once for both."""

    def unstack(self, both: Value, like: Value) -> tuple[Value, Value]:
        """The two parts again. The first has the rows of `like`."""

    def gather_output_rows(self, x: Value) -> Value:
        """Only the rows that asked for logits."""


Forward = Callable[[Ops[Any]], Sequence[Any]]
Runner = Callable[[Rows], Sequence[Logits]]
ExecutionContext = Callable[[], AbstractContextManager[object]]
"""Inside `with lane():` a thread's passes run on the lane's own share of the device, beside those of other lanes."""


class Backend(Protocol):
    name: str
    threads: int
    device: torch.device
    accelerated: bool
    """Whether it computes elsewhere than on the host's cores, where many rows cost little more than one."""
    quantizes: bool
    """Whether it has quantised matrices."""

    def matrix(self, outputs: int, inputs: int, storage: Storage, *, gated: bool = False) -> Matrix:
        """A gated matrix takes the gate's rows and then the up projection's."""

    def page_bytes(self, shape: CacheShape) -> int: ...

    def kv_store(self, shape: CacheShape, pages: int) -> KVStore: ...

    def compile(self, forward: Forward, store: Any) -> Runner:
        """Make a function from rows to the values that `forward` returns, which uses a store made by this back end."""

    def execution_context(self, threads: int) -> ExecutionContext: ...

    def gumbel_top_k(
        self, logits: Floats, temperature: float, key: int, count: int, inverse_temperature: float
    ) -> Ranking:
        """The `count` best tokens by score = logit + temperature * noise, and their softmax(score * sharpness).

        The noise is Gumbel, and a function of the 64-bit key and the token id alone. The best token is therefore a
        sample of softmax(logits / temperature). The lowest id wins a tie, and -inf and NaN are never listed.
        """
