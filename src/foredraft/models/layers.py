"""The arithmetic of one layer, written once for every family, every back end, the drafters and the trainer."""

from collections.abc import Sequence
from functools import cache
from typing import Generic

from foredraft.models.weights import Layer
from foredraft.ops.protocol import Matrix, Norm, Ops, Value


class LayerRunner(Generic[Value]):
    """Takes the rows of one pass through layers. `index` is always the layer's number in the KV cache."""

    def __init__(self, ops: Ops[Value]) -> None:
        self._ops = ops
        self._rope_tables = cache(ops.rope_table)  # layers with the same frequencies share a table

    def attend(
        self, layer: Layer, index: int, x: Value, *, outputs_only: bool = False, inputs: Value | None = None
    ) -> Value:
        """The attention block, from hidden states [rows, hidden] to the same.

        With `outputs_only`, every row still writes its key and value, but only those that ask for logits go on.
        That is all that a model's last layer needs. `inputs` [rows, input_size] takes the place of norm(x).
        """
        ops, weights = self._ops, layer.attention
        source, norm = (x, layer.attention_norm) if inputs is None else (inputs, None)
        qkv = self._project(source, weights.qkv, norm)
        rope_table, scale = self._rope_table(layer), layer.spec.mixer.scale
        heads = ops.attention(qkv, rope_table, index, weights.query_norm, weights.key_norm, scale)
        if outputs_only:
            x, heads = ops.gather_output_rows(x), ops.gather_output_rows(heads)
        return self._add_branch(layer, x, heads, weights.out, layer.post_attention_norm)

    def feed_forward(self, layer: Layer, x: Value) -> Value:
        """The MLP block, from hidden states [rows, hidden] to the same."""
        inner = self._ops.linear(x, layer.gate_up, norm=layer.mlp_norm, activation=layer.spec.ffn.activation)
        return self._add_branch(layer, x, inner, layer.down, layer.post_mlp_norm)

    def write_kv(self, layer: Layer, index: int, x: Value, keys_values: Sequence[Matrix], norm: Norm | None) -> None:
        """Cache the keys and values that `keys_values` makes of norm(x), for rows that attend to nothing."""
        projected = self._project(x, keys_values, norm)
        self._ops.write_kv(projected, self._rope_table(layer), index, layer.attention.key_norm)

    def _rope_table(self, layer: Layer) -> Value:
        """A layer without RoPE turns every pair by an angle of zero, which changes no bit."""
        attention = layer.spec.mixer
        return self._rope_tables(attention.rope or (0.0,) * (attention.head_dim // 2))

    def _project(self, x: Value, segments: Sequence[Matrix], norm: Norm | None) -> Value:
        parts = [self._ops.linear(x, segment, norm=norm) for segment in segments]
        return parts[0] if len(parts) == 1 else self._ops.concat(parts)

    def _add_branch(self, layer: Layer, x: Value, inner: Value, matrix: Matrix, post_norm: Norm | None) -> Value:
        """x + residual_scale * post_norm(matrix(inner)). In most models that is a single fused operation."""
        ops, scale = self._ops, layer.spec.residual_scale
        if post_norm is None and scale == 1:
            return ops.linear(inner, matrix, residual=x)
        branch = ops.linear(inner, matrix)
        if post_norm:
            branch = ops.rms_norm(branch, post_norm)
        return ops.add(x, branch if scale == 1 else ops.scale(branch, scale))
