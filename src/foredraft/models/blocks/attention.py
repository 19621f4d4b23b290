"""The weights of an attention block. `LayerRunner` has its arithmetic, since layers share their RoPE tables."""

from dataclasses import dataclass

from foredraft.models.loaders import Projections, WeightLoader
from foredraft.models.spec import ModelSpec
from foredraft.ops.protocol import PLAIN_ATTENTION, AttentionOptions, Matrix, Norm


@dataclass(frozen=True, kw_only=True)
class AttentionWeights:
    qkv: list[Matrix]
    """The query, key and value projections. They are one matrix, unless a file stores them in different types."""
    gate: Matrix | None
    query_norm: Norm | None
    key_norm: Norm | None
    options: AttentionOptions
    out: Matrix

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in (*self.qkv, self.gate, self.out) if matrix)


def load_attention(loader: WeightLoader, index: int, fed_by: Norm | None = None) -> AttentionWeights:
    names, hidden, spec = loader.spec.names, loader.spec.hidden_size, loader.spec.layers[index].attention
    queries, inputs, writes = spec.heads * spec.head_dim, spec.input_size or hidden, spec.kv_from is None
    fed_by = None if spec.input_size else fed_by

    def head_norm(part: str) -> Norm | None:
        if not spec.qk_norm:
            return None
        name = names.in_layer(index, part)
        return loader.norm(name, spec.head_dim) if spec.qk_norm_weights else loader.weightless_norm(spec.head_dim)

    def matrix(part: str, outputs: int) -> Matrix:
        return loader.matrix({names.in_layer(index, part): outputs}, inputs, bias=spec.qkv_bias, fed_by=fed_by)

    if writes and spec.values_from_keys:
        qkv = [matrix(names.query, queries), matrix(names.key, spec.kv_heads * spec.head_dim)]
    else:
        keys_values = _key_value_projections(loader.spec, index) if writes else {}
        projections = {names.in_layer(index, names.query): queries, **keys_values}
        qkv = loader.segments(projections, inputs, bias=spec.qkv_bias, fed_by=fed_by)
    return AttentionWeights(
        qkv=qkv,
        gate=matrix(names.output_gate, queries) if spec.gated else None,
        query_norm=head_norm(names.query_norm),
        key_norm=head_norm(names.key_norm) if writes else None,
        options=_load_options(loader, index),
        out=loader.matrix({names.in_layer(index, names.out): hidden}, queries, bias=spec.out_bias),
    )


def load_keys_values(loader: WeightLoader, index: int) -> list[Matrix]:
    """A layer's key and value projections without its queries, for rows that only write to the KV cache."""
    spec, attention = loader.spec, loader.spec.layers[index].attention
    inputs, projections = attention.input_size or spec.hidden_size, _key_value_projections(spec, index)
    if attention.values_from_keys:
        keys = spec.names.in_layer(index, spec.names.key)
        return 2 * [loader.matrix({keys: projections[keys]}, inputs, bias=attention.qkv_bias)]
    return loader.segments(projections, inputs, bias=attention.qkv_bias)


def _key_value_projections(spec: ModelSpec, index: int) -> Projections:
    names, attention = spec.names, spec.layers[index].attention
    return {names.in_layer(index, part): attention.kv_heads * attention.head_dim for part in (names.key, names.value)}


def _load_options(loader: WeightLoader, index: int) -> AttentionOptions:
    names, spec = loader.spec.names, loader.spec.layers[index].attention
    if not (spec.value_norm or spec.sinks or spec.growth) and spec.kv_from is None:
        return PLAIN_ATTENTION
    return AttentionOptions(
        value_norm=loader.weightless_norm(spec.head_dim) if spec.value_norm else None,
        sinks=loader.array(names.in_layer(index, names.sinks), [spec.heads]) if spec.sinks else None,
        growth=spec.growth,
        growth_period=spec.growth_period,
        writes=spec.kv_from is None,
    )
