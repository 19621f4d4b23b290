from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from foredraft.ops.row_arrays import RowArrays
from foredraft.ops.rows import Rows
from foredraft.ops.tree import Bounds, Frontier, RankedNodes, RateTable, Tree
from foredraft.ops.verification import Accepted, Review, Selection

BLOCK_OUTPUTS: int
PAGE_SIZE: int
PACKING_VERSION: int

def preferred_streams() -> int: ...
def instruction_sets() -> list[str]: ...
def rank_nodes(tree: Tree, limits: NDArray[np.int64], out: RankedNodes, /) -> None: ...
def mark_expandable(
    tree: Tree,
    ranking: RankedNodes,
    bounds: Bounds,
    width: int,
    covered: NDArray[np.bool_] | None,
    starts: NDArray[np.bool_] | None,
    out: NDArray[np.bool_],
    /,
) -> None: ...
def take_nodes(
    tree: Tree,
    ranking: RankedNodes,
    chosen: NDArray[np.bool_],
    first_output: int,
    fields: NDArray[np.int64],
    paths: NDArray[np.int64],
    /,
) -> int: ...
def expand_nodes(
    tree: Tree,
    frontier: Frontier,
    tokens: NDArray[np.int64],
    probs: NDArray[np.float32],
    classes: NDArray[np.int64],
    rates: RateTable,
    first_column: int,
    round_number: int,
    merges: bool,
    /,
) -> None: ...
def share_rows(ranking: RankedNodes, total: int, sizes: NDArray[np.int64], /) -> int: ...
def list_rows(tree: Tree, ranking: RankedNodes, last_tokens: NDArray[np.int64], out: Selection, /) -> None: ...
def accept_rows(selection: Selection, drawn: NDArray[np.int64], out: Accepted, /) -> None: ...
def review_nodes(tree: Tree, tokens: NDArray[np.int64], out: Review, /) -> None: ...

class Activation(Enum):
    silu = 0
    gelu_tanh = 1
    sigmoid = 2
    clamped_swiglu = 3

class AttentionSettings:
    def __init__(
        self,
        query_norm: Sequence[float] = ...,
        key_norm: Sequence[float] = ...,
        value_norm: Sequence[float] = ...,
        sinks: Sequence[float] = ...,
        eps: float = 0,
        scale: float = 1,
        growth: float = 0,
        growth_period: int = 1,
        writes: bool = True,
    ) -> None: ...

class Routing:
    def __init__(self, top_k: int, renormalize: bool, scales: Sequence[float], /) -> None: ...

class DeltaSettings:
    def __init__(
        self,
        key_heads: int,
        tiled: bool,
        kernel: Sequence[float],
        rates: Sequence[float],
        dt_bias: Sequence[float],
        norm: Sequence[float],
        eps: float,
        /,
    ) -> None: ...

class LayerShape:
    def __init__(
        self,
        kv_heads: int = 0,
        head_dim: int = 0,
        window: int = 0,
        record_width: int = 0,
        state_heads: int = 0,
        key_dim: int = 0,
        value_dim: int = 0,
        quantized: bool = False,
    ) -> None: ...
    @property
    def page_bytes(self) -> int: ...

class Device:
    def __init__(self, instruction_set: str, threads: int, streams: int, /) -> None: ...
    @property
    def shared_seconds(self) -> float: ...
    def gumbel_top_k(
        self, logits: NDArray[np.float32], temperature: float, key: int, count: int, inverse_temperature: float
    ) -> tuple[list[int], list[float]]: ...

class Matrix:
    def __init__(
        self, device: Device, format: str, outputs: int, inputs: int, gated: bool, memory: NDArray[np.uint8] = ..., /
    ) -> None: ...
    def load(
        self, first_row: int, format: str, rows: NDArray[np.uint8], input_scales: Sequence[float] = ...
    ) -> None: ...
    def contents(self) -> NDArray[np.uint8]: ...
    def load_bias(self, bias: Sequence[float], /) -> None: ...
    @property
    def nbytes(self) -> int: ...

class KVStore:
    def __init__(self, shapes: Sequence[LayerShape], pages: int, transient_pages: int, states: int, /) -> None: ...
    def copy(self, device: Device, sources: Sequence[int], destinations: Sequence[int], transient: bool, /) -> None: ...
    def page_memory(self, layer: int, /) -> NDArray[np.uint8]: ...
    def state_memory(self, layer: int, /) -> NDArray[np.uint8]: ...

class Program:
    def __init__(self, cache: KVStore, /) -> None: ...
    def embed(self, table: Matrix, aux_rows: bool, /) -> int: ...
    def input_embeds(self, width: int, aux_rows: bool, /) -> int: ...
    def rope_table(self, frequencies: Sequence[float], factor: float, aux_rows: bool, /) -> int: ...
    def rms_norm(self, input: int, norm: Sequence[float], eps: float, /) -> int: ...
    def silu(self, input: int, /) -> int: ...
    def scale(self, input: int, factor: float, /) -> int: ...
    def add(self, first: int, second: int, /) -> int: ...
    def convolve(self, input: int, offsets: int, kernel: Sequence[float], /) -> int: ...
    def linear(
        self,
        input: int,
        matrix: Matrix,
        norm: Sequence[float],
        eps: float,
        residual: int | None,
        activation: Activation,
    ) -> int: ...
    def soft_cap(self, input: int, cap: float, /) -> int: ...
    def gate(self, input: int, gates: int, activation: Activation, /) -> int: ...
    def linear_blocks(self, input: int, matrix: Matrix, most: int, /) -> int: ...
    def experts(
        self,
        input: int,
        router_logits: int,
        gate_up: Matrix,
        down: Matrix,
        norm: Sequence[float],
        eps: float,
        activation: Activation,
        routing: Routing,
        /,
    ) -> int: ...
    def short_conv(self, input: int, layer: int, kernel: Sequence[float], /) -> int: ...
    def gated_delta(self, mixed: int, controls: int, layer: int, settings: DeltaSettings, /) -> int: ...
    def columns(self, input: int, first: int, width: int, /) -> int: ...
    def attention(self, qkv: int, rope_table: int, layer: int, settings: AttentionSettings, /) -> int: ...
    def write_kv(
        self, keys_values: int, rope_table: int, layer: int, key_norm: Sequence[float], eps: float, /
    ) -> None: ...
    def gather_output_rows(self, input: int, /) -> int: ...
    def concat(self, inputs: Sequence[int], /) -> int: ...
    def stack(self, first: int, aux_rows: int, /) -> int: ...
    def unstack(self, input: int, aux_rows: bool, /) -> int: ...
    def keep(self, input: int, /) -> tuple[int, int]: ...
    def run(self, device: Device, rows: Rows | RowArrays, results: Sequence[NDArray[np.float32]]) -> None: ...
