"""Finds a model's tensors in a checkpoint that has fused, stacked or reshaped them.

The loading code asks for one matrix for each projection. The experts of a layer count as one projection, which has the
outputs of every expert, one expert after another.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate, chain
from operator import itemgetter

import numpy as np

from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.checkpoints.views import View, ViewedCheckpoint
from foredraft.models.spec import MLP, Attention, GatedDelta, ModelSpec, MoE, ShortConv
from foredraft.ops.dtype import Tensor

Views = Iterator[tuple[str, View]]


def with_views(checkpoint: Checkpoint, spec: ModelSpec) -> Checkpoint:
    # A query with a gate may itself be part of a fused tensor, so it is split in a second round.
    for find in (_Layer.views, _Layer.gated_queries):
        layers = (_Layer(checkpoint, spec, index) for index in range(len(spec.layers)))
        if views := dict(chain.from_iterable(map(find, layers))):
            checkpoint = ViewedCheckpoint(checkpoint, views)
    return checkpoint


class _Layer:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, index: int) -> None:
        self._checkpoint = checkpoint
        self._spec = spec.layers[index]
        self._names = spec.names
        self._hidden = spec.hidden_size
        self._prefix = spec.names.in_layer(index, "")

    def views(self) -> Views:
        names, mixer, ffn = self._names, self._spec.mixer, self._spec.ffn
        if isinstance(mixer, Attention):
            queries, keys = (1 + mixer.gated) * mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
            yield from self._split(names.qkv, {names.query: queries, names.key: keys, names.value: keys})
        if isinstance(mixer, ShortConv):
            yield from self._reshaped(names.conv, [mixer.width, mixer.taps], [mixer.width, 1, mixer.taps])
        if isinstance(mixer, GatedDelta):
            yield from self._reshaped(names.delta_conv, [mixer.channels, mixer.taps], [mixer.channels, 1, mixer.taps])
        if isinstance(ffn, MLP) and self._shape(f"{names.gate}.weight") is None:
            yield from self._split(names.gate_up, dict.fromkeys((names.gate, names.up), ffn.intermediate_size))
        if moe := self._spec.moe:
            yield from self._reshaped(names.shared_router, [1, self._hidden], [self._hidden])
            yield from self._experts(moe, "weight")
            yield from self._experts(moe, "bias") if moe.expert.bias else ()

    def gated_queries(self) -> Views:
        """The query projection of gated attention holds each head's query and then that head's gate."""
        names, spec = self._names, self._spec.mixer
        if not isinstance(spec, Attention) or not spec.gated:
            return
        size = spec.head_dim
        for kind, columns in (("weight", [self._hidden]), ("bias", []))[: 1 + spec.qkv_bias]:
            for part, rows in ((names.query, slice(size)), (names.output_gate, slice(size, None))):
                source, shape = f"{self._prefix}{names.query}.{kind}", [2 * spec.heads * size, *columns]
                yield f"{self._prefix}{part}.{kind}", View([source], shape, 2 * size, itemgetter(rows))

    def _shape(self, part: str) -> tuple[int, ...] | None:
        return self._checkpoint.shape(self._prefix + part) if self._prefix + part in self._checkpoint else None

    def _split(self, fused: str, parts: Mapping[str, int]) -> Views:
        """The projections that the checkpoint stores one after another as `fused`, if it does."""
        total = sum(parts.values())
        for kind, columns in (("weight", [self._hidden]), ("bias", [])):
            for part, end in zip(parts, accumulate(parts.values()), strict=True):
                if self._shape(source := f"{fused}.{kind}"):
                    rows = itemgetter(slice(end - parts[part], end))
                    yield f"{self._prefix}{part}.{kind}", View([self._prefix + source], [total, *columns], total, rows)

    def _reshaped(self, part: str, shape: list[int], stored: list[int]) -> Views:
        if self._shape(f"{part}.weight") == tuple(stored):
            name = f"{self._prefix}{part}.weight"
            yield name, View([name], stored, stored[0], lambda whole: np.reshape(whole, shape))

    def _experts(self, spec: MoE, kind: str) -> Views:
        names, hidden, inner = self._names, self._hidden, spec.expert.intermediate_size
        halves = (slice(0, None, 2), slice(1, None, 2)) if spec.interleaved else (slice(inner), slice(inner, None))
        for part, outputs, inputs, half in (
            (names.expert_gate, inner, hidden, halves[0]),
            (names.expert_up, inner, hidden, halves[1]),
            (names.expert_down, hidden, inner, None),
        ):
            columns = [inputs] if kind == "weight" else []
            group, _, last = part.rpartition(".")
            if view := self._stacked(spec, part, kind, [outputs, *columns], slice(None)) or (
                half and self._stacked(spec, names.expert_gate_up, kind, [2 * outputs, *columns], half)
            ):
                yield f"{self._prefix}{part}.{kind}", view
            elif self._shape(f"{group}.0.{last}.{kind}"):
                sources = [f"{self._prefix}{group}.{expert}.{last}.{kind}" for expert in range(spec.experts)]
                yield f"{self._prefix}{part}.{kind}", View(sources, [outputs, *columns], outputs, np.asarray)

    def _stacked(self, spec: MoE, part: str, kind: str, shape: list[int], rows: slice) -> View | None:
        """Some rows of each expert, from a tensor whose first axis counts the experts."""
        bare = part if kind == "weight" else f"{part}_bias"
        if (source := next(filter(self._shape, (f"{part}.{kind}", bare)), None)) is None:
            return None
        # transformers keeps gpt-oss's experts as [inputs, outputs], unless they are in MXFP4.
        transposed = spec.interleaved and source == part and not self._checkpoint.storage(self._prefix + part).quantized

        def select(one: Tensor) -> Tensor:
            selected: Tensor = (one[0].T if transposed else one[0])[rows]
            return selected

        return View([self._prefix + source], [spec.experts, *(shape[::-1] if transposed else shape)], 1, select)
