"""A checkpoint in which the several tensors of each quantised matrix appear as one, under the matrix's usual name."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foredraft.checkpoints.quantized.layouts import LAYOUTS, Parts, StoredMatrix
from foredraft.checkpoints.quantized.rows import RowReader
from foredraft.checkpoints.quantized.scheme import QuantizationConfig, Scheme, float_type
from foredraft.checkpoints.safetensors import OTHER_SENSES, Checkpoint, Entry
from foredraft.ops.dtype import DType, Tensor

_SUFFIXES = {layout.codes_suffix: layout.name_suffix for layout in LAYOUTS.values() if layout.codes_suffix}


class _Quantized(NamedTuple):
    """A matrix, or a stack of them with one for each expert."""

    parts: Parts
    scheme: Scheme

    def matrix(self, expert: int | None) -> StoredMatrix:
        return LAYOUTS[self.scheme.layout](replace(self.parts, expert=expert), self.scheme)


class QuantizedCheckpoint(Checkpoint):
    def __init__(
        self, model_name: str, weights: Sequence[Path], settings: Sequence[Path], config: QuantizationConfig
    ) -> None:
        super().__init__(model_name, weights, settings)
        self._quantized: dict[str, _Quantized] = {}
        self._latest: dict[tuple[str, bool], RowReader] = {}
        self._has_warned = False
        stored = dict(self._entries)
        for tensor, entry in stored.items():
            if found := _matrix_of(tensor, entry):
                self._add(Parts(model_name, stored, found[0]), found[1], entry, config)

    @property
    def widened(self) -> list[str]:
        schemes = {(each.scheme, self.shape(name)[-1]) for name, each in self._quantized.items()}
        return sorted({scheme.title for scheme, inputs in schemes if not scheme.exact_type(inputs)})

    def dtype(self, name: str) -> DType:
        return float_type(self.storage(name)) if name in self._quantized else super().dtype(name)

    def storage(self, name: str) -> DType:
        if name not in self._quantized:
            return super().storage(name)
        return self._quantized[name].scheme.storage(self.shape(name)[-1])

    def read_rows(self, name: str, first: int, count: int, *, stored: bool = False) -> Tensor:
        if name not in self._quantized:
            return super().read_rows(name, first, count)
        quantized, shape = self._quantized[name], self.shape(name)
        dtype = (quantized.scheme.exact_type(shape[-1]) if stored else None) or self.dtype(name)
        if len(shape) == 3:
            readers = (self._open(name, expert, stored) for expert in range(first, first + count))
            return np.stack([reader.read(0, shape[1], dtype) for reader in readers])
        reader = self._latest.get((name, stored)) or self._open(name, None, stored)
        self._latest = {(name, stored): reader} if first + count < shape[0] else {}  # It is kept until its last chunk.
        return reader.read(first, count, dtype)

    def _add(self, parts: Parts, name: str, codes: Entry, config: QuantizationConfig) -> None:
        if (scheme := config.scheme(name.removesuffix(".weight"))) is None:
            raise parts.misfit("", "is quantised, and quantization_config does not say how")
        self._quantized[name] = quantized = _Quantized(parts, scheme)
        experts = codes.shape[:1] if len(codes.shape) == 3 + (scheme.layout == "gpt-oss") else ()
        matrix = quantized.matrix(max(0, experts[0] - 1) if experts else None)
        self._entries[name] = replace(codes, shape=(*experts, matrix.outputs, matrix.inputs))

    def _open(self, name: str, expert: int | None, for_kernels: bool) -> RowReader:
        reader = RowReader(self._quantized[name].matrix(expert))
        if for_kernels and not reader.scales_fit_fp16() and not self._has_warned:
            self._has_warned = True
            logging.getLogger("foredraft").warning(
                "The scales of %s in %s are too small for fp16, in which matrices may keep them, so those weights lose "
                "precision. If the replies suffer, use the original model.",
                *(name, self._model_name),
            )
        return reader


def _matrix_of(tensor: str, entry: Entry) -> tuple[str, str] | None:
    """If the tensor holds the codes of a matrix of the language model: the stem of its parts' names, and its name."""
    if OTHER_SENSES.search(tensor):
        return None
    for codes_suffix, name_suffix in _SUFFIXES.items():
        if (stem := tensor.removesuffix(codes_suffix)) != tensor:
            return stem, stem + name_suffix
    is_plain = entry.dtype in ("I8", "F8_E4M3") and tensor.endswith((".weight", "_proj"))
    return (tensor, tensor) if is_plain else None
