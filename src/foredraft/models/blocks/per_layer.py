"""Gemma 4's per-layer inputs. Each layer gets a few values of its own from the token, and adds a third branch:

input = (norm(projection(embedding) / sqrt(hidden)) + sqrt(size) * second embedding) / sqrt(2)
x     = x + norm(out(gelu(gate(x)) * input))
"""

from dataclasses import dataclass
from typing import Generic

from foredraft.models.loaders import WeightLoader
from foredraft.ops.protocol import Matrix, Norm, Ops, Value


@dataclass(frozen=True, kw_only=True)
class PerLayerTables:
    """Each gives the values of all layers side by side."""

    embedding: Matrix
    projection: Matrix
    norm: Norm
    """It includes both divisions."""


@dataclass(frozen=True, kw_only=True)
class PerLayerBranch:
    size: int
    gate: Matrix
    out: Matrix
    post_norm: Norm

    @property
    def nbytes(self) -> int:
        return self.gate.nbytes + self.out.nbytes

    def run(self, ops: Ops[Value], x: Value, inputs: Value) -> Value:
        """The hidden states [rows, hidden] with the branch added, given the layer's inputs [rows, size]."""
        gated = ops.gate(inputs, ops.linear(x, self.gate), "gelu_tanh")
        return ops.add(x, ops.rms_norm(ops.linear(gated, self.out), self.post_norm))


class PerLayerInputs(Generic[Value]):
    """The inputs of one pass."""

    def __init__(self, ops: Ops[Value], tables: PerLayerTables, embedded: Value) -> None:
        self._ops = ops
        self._norm = tables.norm
        self._size = len(tables.norm.weight)
        self._parts = [ops.linear(embedded, tables.projection), ops.embed(tables.embedding)]

    def gather_output_rows(self) -> None:
        self._parts = [self._ops.gather_output_rows(part) for part in self._parts]

    def of_layer(self, index: int) -> Value:
        ops, size = self._ops, self._size
        projected, embedded = (ops.columns(part, index * size, size) for part in self._parts)
        return ops.add(ops.rms_norm(projected, self._norm), ops.scale(embedded, (size / 2) ** 0.5))


def load_tables(loader: WeightLoader) -> PerLayerTables:
    spec, names = loader.spec, loader.spec.names
    width, norm = len(spec.layers) * spec.per_layer_size, loader.norm(names.per_layer_norm, spec.per_layer_size)
    return PerLayerTables(
        embedding=loader.matrix({names.per_layer_embedding: spec.vocab_size}, width),
        projection=loader.matrix({names.per_layer_projection: width}, spec.hidden_size),
        norm=Norm(norm.weight * 0.5**0.5, norm.eps * spec.hidden_size),
    )


def load_branch(loader: WeightLoader, index: int) -> PerLayerBranch:
    names, hidden, size = loader.spec.names, loader.spec.hidden_size, loader.spec.per_layer_size
    return PerLayerBranch(
        size=size,
        gate=loader.matrix({names.in_layer(index, names.per_layer_gate): size}, hidden),
        out=loader.matrix({names.in_layer(index, names.per_layer_out): hidden}, size),
        post_norm=loader.norm(names.in_layer(index, names.post_per_layer_norm), hidden),
    )
