"""What a back end provides. The reference back end is the specification of each operation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from foredraft.ops.dtype import DType, Tensor
from foredraft.ops.logits import Floats as Floats
from foredraft.ops.logits import Logits, Ranking
from foredraft.ops.rows import Rows
from foredraft.params import Quantization as Quantization

Value = TypeVar("Value")
Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    """An RMSNorm: x / sqrt(mean(x ** 2) + eps) * weight."""

    weight: Any
    """A float32 array. In training it is a PyTorch tensor, so that gradients can reach it."""
    eps: float


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps in the KV cache for each token."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    """How many of the latest tokens the layer sees, if not all. The context is never longer than this."""


CacheSpec = tuple[LayerCache, ...]


class Matrix(Protocol):
    """A linear layer's weights in the back end's own layout, filled piece by piece."""

    def load(self, first_row: int, rows: Tensor) -> None:
        """Any matrix takes floats, and converts them to its type. Quantised rows must be of the matrix's own type."""

    def load_bias(self, bias: Floats) -> None: ...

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
        """The same operations on the pass's auxiliary rows, which join it at a later layer."""

    def embed(self, table: Any) -> Value:
        """Look up each row's token in the table."""

    def input_embeds(self, width: int) -> Value:
        """The vectors in `Rows.input_embeds`."""

    def rope_table(self, frequencies: Sequence[float]) -> Value:
        """RoPE's cosines and then its sines, for each row's position."""

    def rms_norm(self, x: Value, norm: Norm) -> Value:
        """Normalise a value. Where only a linear layer reads the result, pass the norm to `linear` instead."""

    def silu(self, x: Value) -> Value: ...

    def scale(self, x: Value, factor: float) -> Value: ...

    def add(self, x: Value, y: Value) -> Value: ...

    def convolve(self, x: Value, offsets: Value, kernel: Floats) -> Value:
        """A causal convolution along rows: y[i] is the sum over taps t of (kernel[t] + offsets[i, t]) * x[i - t].

        `kernel` is [taps, width], and `offsets` is [rows, taps * groups], with one offset for each group of adjacent
        channels. Row i - t counts only if it is t positions before row i in the same sequence.
        """

    def linear(
        self,
        x: Value,
        matrix: Any,
        *,
        norm: Norm | None = None,
        residual: Value | None = None,
        activation: Activation = "silu",
    ) -> Value:
        """residual + matrix(norm(x)). A gated matrix gives activation(gate(x)) * up(x)."""

    def attention(
        self, qkv: Value, rope_table: Value, layer: int, query_norm: Norm | None, key_norm: Norm | None, scale: float
    ) -> Value:
        """Normalise and rotate the heads, write keys and values to the cache, and attend as the rows say.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_dim]. The result is softmax(scale * q k) v for each head.
        """

    def write_kv(self, keys_values: Value, rope_table: Value, layer: int, key_norm: Norm | None) -> None:
        """Write keys and values to the cache as `attention` does, for rows that have no queries."""

    def concat(self, parts: Sequence[Value]) -> Value:
        """Put the values side by side."""

    def stack(self, x: Value, aux_rows: Value) -> Value:
        """Put ordinary rows above auxiliary ones, so that a linear layer reads its weights once for both."""

    def unstack(self, both: Value, like: Value) -> tuple[Value, Value]:
        """Split a stacked value into its two parts. The first has the rows of `like`."""

    def gather_output_rows(self, x: Value) -> Value:
        """Keep only the rows that asked for logits."""


Forward = Callable[[Ops[Any]], Sequence[Any]]
Runner = Callable[[Rows], Sequence[Logits]]
ExecutionContext = Callable[[], AbstractContextManager[object]]
"""Inside `with context():` a thread's passes run on a share of the device, beside those of other contexts."""


class Backend(Protocol):
    name: str
    threads: int
    device: str
    """PyTorch's name for the device whose memory it uses, such as "cpu" or "cuda:0"."""
    accelerated: bool
    """Whether it computes elsewhere than on the host's cores, where many rows cost little more than one."""
    quantizes: bool
    """Whether it has quantised matrices."""

    def matrix(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> Matrix:
        """A gated matrix takes the gate's rows and then the up projection's."""

    def page_bytes(self, spec: CacheSpec) -> int: ...

    def kv_store(self, spec: CacheSpec, pages: int) -> KVStore: ...

    def compile(self, forward: Forward, store: Any) -> Runner:
        """Make a function from rows to the values that `forward` returns, which uses a store made by this back end."""

    def execution_context(self, threads: int) -> ExecutionContext: ...

    def gumbel_top_k(
        self, logits: Floats, temperature: float, key: int, count: int, inverse_temperature: float
    ) -> Ranking:
        """The `count` best tokens by score = logit + temperature * noise, with their probabilities.

        Those are softmax(score * inverse_temperature) over the whole vocabulary.
        The noise is Gumbel, and a function of the 64-bit key and the token id alone. The best token is therefore a
        sample of softmax(logits / temperature). The lowest id wins a tie, and -inf and NaN are never listed.
        """
