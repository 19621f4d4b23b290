"""The arithmetic of one layer, written once for every family, every back end, the drafters and the trainer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Generic

from foredraft.models.blocks.attention import AttentionWeights
from foredraft.models.loaders import project
from foredraft.models.rope import Rope
from foredraft.models.weights import Layer
from foredraft.ops.protocol import Matrix, Norm, Ops, Value


class LayerRunner(Generic[Value]):
    """Takes the rows of one pass through layers. `index` is always the layer's number in the KV cache."""

    def __init__(self, ops: Ops[Value]) -> None:
        self._ops = ops
        self._rope_tables = cache(ops.rope_table)  # layers with the same frequencies share a table
        self._outputs_only = False

    def attend(
        self, layer: Layer, index: int, x: Value, *, outputs_only: bool = False, inputs: Value | None = None
    ) -> Value:
        """The block that mixes tokens, from hidden states [rows, hidden] to the same.

        With `outputs_only`, every row still writes to the cache, but only those that ask for logits go on. Any later
        layer must then write nothing. `inputs` [rows, input_size] takes the place of norm(x) in attention.
        """
        ops, mixer = self._ops, layer.mixer
        if not isinstance(mixer, AttentionWeights):
            mixed = mixer.mix(ops, index, x, layer.attention_norm)
        elif inputs is None:
            mixed = self.attention_heads(layer, index, x, layer.attention_norm)
        else:
            mixed = self.attention_heads(layer, index, inputs, None)
        if outputs_only:
            x, mixed, self._outputs_only = ops.gather_output_rows(x), ops.gather_output_rows(mixed), True
        return self._add_branch(
            layer, x, lambda residual: ops.linear(mixed, mixer.out, residual=residual), layer.post_attention_norm
        )

    def attention_heads(self, layer: Layer, index: int, x: Value, norm: Norm | None) -> Value:
        """Attention from norm(x) up to its output projection, as [rows, heads * head_dim]."""
        ops, weights, spec = self._ops, layer.attention, layer.spec.attention
        parts = [ops.linear(x, segment, norm=norm) for segment in weights.qkv]
        if spec.values_from_keys and spec.kv_from is None:
            parts.append(parts[-1])
        qkv = ops.concat(parts) if parts[1:] else parts[0]
        rope_table, options = self._rope_table(layer), weights.options
        if self._outputs_only:
            rope_table, options = ops.gather_output_rows(rope_table), replace(options, outputs_only=True)
        source = index if spec.kv_from is None else spec.kv_from
        heads = ops.attention(qkv, rope_table, source, weights.query_norm, weights.key_norm, spec.scale, options)
        return ops.gate(heads, ops.linear(x, weights.gate, norm=norm), "sigmoid") if weights.gate else heads

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        """The MLP or the experts, from hidden states [rows, hidden] to the same."""
        return self._add_branch(
            layer, x, lambda residual: layer.ffn.run(self._ops, x, layer.mlp_norm, residual), layer.post_mlp_norm
        )

    def finish(self, layer: Layer, x: Value, inputs: Value | None) -> Value:
        """What some families do after the MLP: a branch on the layer's own `inputs` [rows, size], and a scale."""
        if layer.per_layer and inputs is not None:
            x = layer.per_layer.run(self._ops, x, inputs)
        return x if layer.scale == 1 else self._ops.scale(x, layer.scale)

    def write_kv(self, layer: Layer, index: int, x: Value, keys_values: Sequence[Matrix], norm: Norm | None) -> None:
        """Cache the keys and values that `keys_values` makes of norm(x), for rows that attend to nothing."""
        projected = project(self._ops, x, keys_values, norm)
        self._ops.write_kv(projected, self._rope_table(layer), index, layer.attention.key_norm)

    def _rope_table(self, layer: Layer) -> Value:
        """A layer without RoPE turns every pair by an angle of zero, which changes no bit."""
        attention = layer.spec.attention
        rope = attention.rope or Rope((0.0,) * (attention.head_dim // 2))
        return self._rope_tables(rope.frequencies, rope.factor)

    def _add_branch(
        self, layer: Layer, x: Value, block: Callable[[Value | None], Value], post_norm: Norm | None
    ) -> Value:
        """x + residual_scale * post_norm(block). `block` adds the residual that it is given, which is cheaper."""
        ops, scale = self._ops, layer.spec.residual_scale
        if post_norm is None and scale == 1:
            return block(x)
        branch = ops.rms_norm(block(None), post_norm) if post_norm else block(None)
        return ops.add(x, branch if scale == 1 else ops.scale(branch, scale))
