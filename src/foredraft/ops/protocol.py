"""What a back end provides. The reference back end is the specification of each operation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from foredraft.ops.arrays import Array, Arrays, Floats
from foredraft.ops.cache_spec import CacheSpec
from foredraft.ops.dtype import DType, Tensor
from foredraft.ops.launch import Handle, Work
from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.rows import Rows
from foredraft.ops.tree import TreeOps
from foredraft.ops.verification import VerificationOps
from foredraft.params import KVCacheDType

Value = TypeVar("Value")
Ranking = tuple[list[int], list[float]]
"""Tokens, best first, and their probabilities."""
Activation = Literal["silu", "gelu_tanh", "sigmoid", "clamped_swiglu"]
"""A gate g and a value u give activation(g) * u. gpt-oss's clamped SwiGLU caps g at 7 and clips u to +-7, and then
gives g * sigmoid(1.702 g) * (u + 1)."""


@dataclass(frozen=True)
class Norm:
    """An RMSNorm: x / sqrt(mean(x ** 2) + eps) * weight."""

    weight: Any
    """A float32 array. In training it is a PyTorch tensor, so that gradients can reach it."""
    eps: float


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """What only some models' attention has."""

    value_norm: Norm | None = None
    sinks: Floats | None = None
    """For each head, a score that joins the softmax and has no value."""
    growth: float = 0.0
    """The scores are multiplied by 1 + growth * ln(1 + position // growth_period)."""
    growth_period: int = 1
    writes: bool = True
    """If False, the input holds only queries, and another layer has written the cache."""
    outputs_only: bool = False
    """Whether those queries are only of the rows that asked for logits."""


PLAIN_ATTENTION = AttentionOptions()


@dataclass(frozen=True, kw_only=True)
class Routing:
    """Each row takes the `top_k` experts with the highest logits, and weighs them by a softmax."""

    top_k: int
    renormalize: bool
    """Whether that softmax is over the chosen experts, and not over all."""
    scales: Floats | None = None
    """A further factor for each expert."""


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """The parameters of gated DeltaNet (arXiv 2412.06464) beside its matrices."""

    key_heads: int
    tiled: bool
    """Whether value head h uses key head h % key_heads. Otherwise neighbouring value heads share a key head."""
    kernel: Floats
    """[taps, channels], for the convolution of the queries, keys and values. The oldest tap is first."""
    rates: Floats
    dt_bias: Floats
    """This and `rates` have an entry for each value head."""
    norm: Norm


class Matrix(Protocol):
    """A linear layer's weights in the back end's own layout, filled piece by piece."""

    def load(self, first_row: int, rows: Tensor) -> None:
        """Any matrix takes floats, and converts them to its type. Quantised rows must be of the matrix's own type."""

    def load_bias(self, bias: Floats) -> None: ...

    @property
    def nbytes(self) -> int: ...


class KVStore(Protocol):
    """What every layer keeps of earlier tokens, in pages."""

    def copy(self, sources: Array, destinations: Array, /, *, transient: bool = False) -> None:
        """Copy slots (see `rows.locate`) in the transient layers or in the others, as part of a launch.

        No slot is a source after it was a destination. A destination of -1 is padding, as in `RowArrays`.
        """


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

    def rope_table(self, frequencies: Sequence[float], factor: float = 1.0) -> Value:
        """RoPE's cosines and then its sines for each row's position, times `factor`."""

    def rms_norm(self, x: Value, norm: Norm) -> Value:
        """Normalise a value. Where only a linear layer reads the result, pass the norm to `linear` instead."""

    def silu(self, x: Value) -> Value: ...

    def scale(self, x: Value, factor: float) -> Value: ...

    def add(self, x: Value, y: Value) -> Value: ...

    def soft_cap(self, x: Value, cap: float) -> Value:
        """cap * tanh(x / cap)."""

    def gate(self, x: Value, gates: Value, activation: Activation) -> Value:
        """activation(gates) * x. The gates have the width of x, or a width of 1."""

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

    def linear_blocks(self, x: Value, matrix: Any, most: int) -> Value:
        """Only the blocks of outputs that `Rows.blocks` lists, side by side, as [rows, most * BLOCK_OUTPUTS].

        Columns beyond the listed blocks, or beyond the matrix's last output, are undefined.
        """

    def experts(
        self,
        x: Value,
        router_logits: Value,
        gate_up: Any,
        down: Any,
        *,
        norm: Norm,
        activation: Activation,
        routing: Routing,
    ) -> Value:
        """The weighted sum of down(gate_up(norm(x))) over each row's chosen experts.

        Each matrix has the outputs of all the experts, one expert after another.
        """

    def attention(
        self,
        qkv: Value,
        rope_table: Value,
        layer: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
        scale: float,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Value:
        """Normalise and rotate the heads, write keys and values to the cache, and attend as the rows say.

        `qkv` is [rows, (heads + 2 * kv_heads) * head_dim]. The result is softmax(scale * q k) v for each head.
        RoPE turns only the first dimensions of a head if the table is narrower than that.
        """

    def write_kv(self, keys_values: Value, rope_table: Value, layer: int, key_norm: Norm | None) -> None:
        """Write keys and values to the cache as `attention` does, for rows that have no queries."""

    def short_conv(self, x: Value, layer: int, kernel: Floats) -> Value:
        """C * conv(B * u), where x is B, C and u side by side, and the convolution runs along each row's path.

        `kernel` is [taps + 1, width], with the oldest tap first and the bias last.
        """

    def gated_delta(self, mixed: Value, controls: Value, layer: int, rule: DeltaRule) -> Value:
        """Gated DeltaNet along each row's path. `mixed` is q, k, v and z side by side, and `controls` is b and a.

        q, k and v pass the convolution and SiLU, and q and k get unit length. Each value head then updates its state:

            S = exp(-rate * softplus(a + dt_bias)) * S
            S = S + k (sigmoid(b) * (v - Sᵀk))ᵀ

        The result is norm(Sᵀq / sqrt(key_dim)) * silu(z). `Rows.states` says where S is read and saved.
        """

    def concat(self, parts: Sequence[Value]) -> Value:
        """Put the values side by side."""

    def columns(self, x: Value, first: int, width: int) -> Value: ...

    def stack(self, x: Value, aux_rows: Value) -> Value:
        """Put ordinary rows above auxiliary ones, so that a linear layer reads its weights once for both."""

    def unstack(self, both: Value, like: Value) -> tuple[Value, Value]:
        """Split a stacked value into its two parts. The first has the rows of `like`."""

    def gather_output_rows(self, x: Value) -> Value:
        """Keep only the rows that asked for logits."""


Forward = Callable[[Ops[Any]], Sequence[Any]]
Runner = Callable[[Rows | RowArrays], Sequence[Array]]
"""Runs a pass. `RowArrays` are for work that has been launched, and give the back end's arrays. `Rows` give NumPy's."""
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
    kv_cache_dtype: KVCacheDType
    """The format of the keys and values in its stores. `reference/paged.py` defines the 8-bit one."""
    prefill_rows: int
    """The most prompt tokens in one pass. More would take memory and gain no speed."""

    @property
    def arrays(self) -> Arrays: ...

    @property
    def trees(self) -> TreeOps: ...

    @property
    def verification(self) -> VerificationOps: ...

    @property
    def first_runs(self) -> int:
        """A count that rises whenever a kernel is compiled or a graph is captured, which takes the host long."""

    def matrix(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> Matrix:
        """A gated matrix takes the gate's rows and then the up projection's."""

    def matrix_bytes(self, outputs: int, inputs: int, dtype: DType, *, gated: bool = False) -> int:
        """The `nbytes` that such a matrix would have."""

    def page_bytes(self, spec: CacheSpec) -> int: ...

    def state_bytes(self, spec: CacheSpec) -> int:
        """The size of one recurrent state, over all layers."""

    def kv_store(self, spec: CacheSpec, pages: int, transient_pages: int | None = None, states: int = 1) -> KVStore:
        """By default there are as many transient pages as others."""

    def compile(self, forward: Forward, store: Any) -> Runner:
        """Make a function from rows to the values that `forward` returns, which uses a store made by this back end."""

    def launch(self, work: Work, *inputs: object, capture: bool = True) -> tuple[Handle[Any], ...]:
        """Queue `work(*inputs)` without waiting for it, and return a handle for each entry of the tuple that it gives.

        NumPy's arrays in the inputs arrive as the back end's, and an input that is a `Handle` arrives as its value.
        With `capture`, a GPU runs `work` once for each combination of shapes and plain values, which must be hashable,
        and then replays it as a graph. It must then depend on nothing else but arrays that stay in place.
        """

    def padded(self, count: int) -> int:
        """The size to which so many requests or rows should be padded, so that few graphs serve all steps."""

    def execution_context(self, threads: int) -> ExecutionContext:
        """On a GPU, what is launched in the context follows all earlier launches, and runs beside later ones."""

    def join(self) -> None:
        """Have later launches follow those of every execution context. The host does not wait."""

    def gumbel_top_k(
        self, logits: Floats, temperature: float, key: int, count: int, inverse_temperature: float
    ) -> Ranking:
        """The `count` best tokens by score = logit + temperature * noise, with their probabilities.

        Those are softmax(score * inverse_temperature) over the whole vocabulary.
        The noise is Gumbel, and a function of the 64-bit key and the token id alone. The best token is therefore a
        sample of softmax(logits / temperature). The lowest id wins a tie, and -inf and NaN are never listed.
        """
