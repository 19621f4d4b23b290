"""A LoRA adapter, merged into its base model's weights as their rows are read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foredraft.checkpoints.peft_config import MERGE_FIRST, AdapterConfig
from foredraft.checkpoints.safetensors import OTHER_SENSES, Checkpoint, Entry, read_header, text_name
from foredraft.errors import ForedraftError
from foredraft.ops.dtype import Tensor

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
_TENSOR = re.compile(
    r"""base_model\.model\.(?P<layer>((?!lora_).)+?)\.(
        (modules_to_save\.|(?P<frozen>base_layer\.|original_module\.))?(?P<whole>weight|bias)
        | lora_(?P<factor>(embedding_)?[AB]|magnitude_vector)(\.weight)?
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class _Update:
    """A layer's weights become W + scale * B A. DoRA then gives each row the length that it has learnt."""

    a: Tensor
    """[rank, inputs]"""
    b: Tensor
    """[outputs, rank]"""
    scale: float
    lengths: Tensor | None

    def apply(self, rows: Tensor, first: int) -> Tensor:
        chosen = slice(first, first + len(rows))
        merged: Tensor = rows.astype(np.float32) + self.scale * (self.b[chosen] @ self.a)
        if self.lengths is not None:
            merged *= self.lengths[chosen, None] / np.linalg.norm(merged, axis=1, keepdims=True)
        return merged.astype(rows.dtype)


class Adapter:
    def __init__(self, name: str, config: AdapterConfig, path: Path) -> None:
        self.name, self.path, self._config = name, path, config
        self._checkpoint = Checkpoint(name, [path])
        self.originals: dict[str, Entry] = {}
        """Its copies of the base model's tensors, whose tables may have grown."""
        self.replacements: dict[str, Entry] = {}
        """The tensors that were trained whole, such as its modules_to_save. Both go by the base model's names."""
        self.factors: dict[str, dict[str, str]] = {}
        """For each layer that it updates, the names of the update's tensors."""
        for tensor, entry in read_header(path).items():
            if OTHER_SENSES.search(tensor):
                continue
            if not (found := _TENSOR.fullmatch(text_name(tensor))):
                raise ForedraftError(f"{name} has the tensor {tensor}, which is no part of plain LoRA; {MERGE_FIRST}.")
            if found["whole"]:
                (self.originals if found["frozen"] else self.replacements)[f"{found['layer']}.{found['whole']}"] = entry
            else:
                self.factors.setdefault(found["layer"], {})[found["factor"]] = tensor
        if not self.factors and not self.replacements:
            raise ForedraftError(f"{path} holds no tensors; save the adapter again.")
        if config.dora and _EMBEDDING in self.factors:
            raise ForedraftError(f"{name} uses DoRA on the embedding, for which there is no support; {MERGE_FIRST}.")
        whole = self.originals | self.replacements
        tables = [whole[name] for layer in (_EMBEDDING, _HEAD) if (name := f"{layer}.weight") in whole]
        self.vocab_size = tables[0].shape[0] if tables and tables[0].shape else None
        """The size of its vocabulary, if it brings an embedding or a head of its own."""
        self.unties_head = bool(tables) or _EMBEDDING in self.factors or _HEAD in self.factors
        """Whether it changes the head or the embedding, which then differ even if the base model ties them."""

    def update(self, layer: str, shape: Sequence[int]) -> _Update:
        """The update of a layer whose weights have this shape."""
        tensors, (outputs, inputs) = self.factors[layer], shape
        a, b = ("embedding_A", "embedding_B") if layer == _EMBEDDING else ("A", "B")
        if tensors.keys() != (expected := {a, b, "magnitude_vector"} if self._config.dora else {a, b}):
            odd = min(tensors.keys() ^ expected)
            raise ForedraftError(f"{self.name} has lora_{odd} missing or astray in {layer}; save the adapter again.")
        rank = self._checkpoint.shape(text_name(tensors[a]))[0]

        def read(factor: str, *shape: int) -> Tensor:
            if self._checkpoint.shape(name := text_name(tensors[factor])) != shape:
                raise self.misfit(layer)
            return self._checkpoint.read(name, shape).astype(np.float32)

        scale = self._config.scale(tensors[a].removeprefix("base_model.model.").partition(".lora_")[0], rank)
        if layer == _EMBEDDING:  # whose inputs, to peft, are the tokens
            return _Update(read(b, inputs, rank).T, read(a, rank, outputs).T, scale, None)
        lengths = read("magnitude_vector", outputs) if self._config.dora else None
        return _Update(read(a, rank, inputs), read(b, outputs, rank), scale, lengths)

    def misfit(self, part: str) -> ForedraftError:
        return ForedraftError(
            f"{part} of {self.name} does not fit {self._config.base}; set base_model_name_or_path in "
            "adapter_config.json to the model that the adapter was trained on."
        )


class MergedCheckpoint(Checkpoint):
    _shape_remedy = "check base_model_name_or_path in adapter_config.json"

    def __init__(self, adapter: Adapter, base: Sequence[Path], settings: Sequence[Path], *, untie: bool) -> None:
        """With `untie`, the head starts out as a copy of the base model's embedding."""
        super().__init__(adapter.name, base, settings)
        self.paths.insert(0, adapter.path)
        self._adapter = adapter
        self._latest: dict[str, _Update] = {}
        if untie:
            embedding = adapter.originals.get(f"{_EMBEDDING}.weight") or self._entry(f"{_EMBEDDING}.weight")
            self._entries.setdefault(f"{_HEAD}.weight", embedding)
        whole = adapter.originals | adapter.replacements
        if strangers := whole.keys() - self._entries.keys():
            raise adapter.misfit(min(strangers))
        self._entries |= whole
        for layer in adapter.factors:
            if f"{layer}.weight" not in self or len(self.shape(f"{layer}.weight")) != 2:
                raise adapter.misfit(layer)

    def _rows(self, name: str, first: int, count: int) -> Tensor:
        rows, layer = super()._rows(name, first, count), name.removesuffix(".weight")
        if layer not in self._adapter.factors:
            return rows
        if layer not in self._latest:  # a tensor is read in many chunks, and then not again
            self._latest = {layer: self._adapter.update(layer, self.shape(name))}
        return self._latest[layer].apply(rows, first)
