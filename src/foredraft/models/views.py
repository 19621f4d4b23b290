"""Finds a model's tensors in a checkpoint that has fused, stacked or reshaped them.

The loading code asks for one matrix for each projection. The experts of a layer count as one projection, which has the
outputs of every expert, one expert after another.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from operator import itemgetter

import numpy as np

from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.checkpoints.views import View, ViewedCheckpoint
from foredraft.models.spec import MLP, Attention, GatedDelta, ModelSpec, MoE, ShortConv
from foredraft.ops.dtype import Tensor

Views = Iterator[tuple[str, View]]


def with_views(checkpoint: Checkpoint, spec: ModelSpec) -> Checkpoint:
    views = {name: view for index in range(len(spec.layers)) for name, view in _Layer(checkpoint, spec, index).views()}
    return ViewedCheckpoint(checkpoint, views) if views else checkpoint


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
            yield from self._attention(mixer)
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

    def _shape(self, part: str) -> tuple[int, ...] | None:
        return self._checkpoint.shape(self._prefix + part) if self._prefix + part in self._checkpoint else None

    def _attention(self, spec: Attention) -> Views:
        """Unless the gates have a tensor of their own, the query projection has each head's query and then its gate."""
        names, size = self._names, spec.head_dim
        holds_gates = spec.gated and not self._shape(f"{names.output_gate}.weight")
        queries, keys = (1 + holds_gates) * spec.heads * size, spec.kv_heads * size
        views = dict(self._split(names.qkv, {names.query: queries, names.key: keys, names.value: keys}))
        for kind, columns in (("weight", [self._hidden]), ("bias", []))[: holds_gates * (1 + spec.qkv_bias)]:
            name = f"{self._prefix}{names.query}.{kind}"
            both = views.get(name) or View([name], [queries, *columns], 2 * size, np.asarray)
            for half, part in enumerate((names.query, names.output_gate)):
                views[f"{self._prefix}{part}.{kind}"] = _half_of_each_head(both, size, half)
        yield from views.items()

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
            one = (
                f"{group}.{{}}.{last}.{kind}" if group else f"{last}.{{}}.{kind}"
            )  # the name of one expert's own tensor
            if view := self._stacked(spec, part, kind, [outputs, *columns], slice(None)) or (
                half and self._stacked(spec, names.expert_gate_up, kind, [2 * outputs, *columns], half)
            ):
                yield f"{self._prefix}{part}.{kind}", view
            elif self._shape(one.format(0)):
                sources = [self._prefix + one.format(expert) for expert in range(spec.experts)]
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


def _half_of_each_head(view: View, size: int, half: int) -> View:
    def select(stored: Tensor) -> Tensor:
        rows = view.select(stored)
        return rows.reshape(-1, 2, size, *rows.shape[1:])[:, half].reshape(-1, *rows.shape[1:])

    return view._replace(select=select)
