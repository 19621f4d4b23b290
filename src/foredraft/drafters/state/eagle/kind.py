"""Finds, checks and loads an EAGLE-3 drafter."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.files import is_eagle_drafter
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.source import LoadedDrafter, LoadRequest, Needs, Target, draft_quantization
from foredraft.drafters.loading.timing import TimedPass
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.state.eagle.config import EagleConfig, EagleNames, parse_eagle_config
from foredraft.drafters.state.eagle.drafter import EagleDrafter, EagleRunner
from foredraft.drafters.state.eagle.model import EagleModel, EagleParts
from foredraft.drafters.state.eagle.weights import load_eagle_weights
from foredraft.errors import ForedraftError
from foredraft.models.loaders import CheckpointLoader, ShapeRecorder
from foredraft.models.sizes import SizeRecorder
from foredraft.models.source import ModelFiles, prefixed
from foredraft.models.spec import ModelSpec
from foredraft.models.weights import head_name
from foredraft.ops.protocol import Backend, Matrix
from foredraft.ops.rows import Rows

_UNUSED_TENSORS = {"t2d", "verifier_lm_head.weight", "verifier_norm.weight", "rope_freqs.weight"}


class EagleKind:
    """Implements `DraftSource` for an EAGLE-3 checkpoint in safetensors or GGUF."""

    kind: ClassVar[str] = "an EAGLE-3 drafter"
    runs_apart: ClassVar[bool] = True

    def __init__(self, files: ModelFiles, config: EagleConfig, gguf: Checkpoint | None = None) -> None:
        self.name = files.name
        self.config = config
        self._files = files
        self._gguf = gguf

    @classmethod
    def open(cls, files: ModelFiles) -> Self | None:
        if not files.gguf:
            with prefixed(files.name):
                return cls(files, parse_eagle_config(files.json)) if is_eagle_drafter(files.json) else None
        # The gguf library is slow to import, and other formats do not need it.
        from foredraft.checkpoints.gguf.file import read_gguf
        from foredraft.drafters.state.eagle.gguf import LAYOUT, read_eagle_gguf

        if (file := read_gguf(files.gguf)).metadata.get("general.architecture") != LAYOUT.architecture:
            return None
        with prefixed(files.name):
            return cls(files, *read_eagle_gguf(files.name, file))

    @classmethod
    def default_for(cls, target: Target) -> None:
        """None is bundled. Each family lists those that were published for its checkpoints."""

    def check(self, target: Target, settings: DraftSettings) -> None:
        config, theirs, depth = self.config, target.source.config, len(target.source.config.layers)
        layers = config.aux_hidden_layers(depth)
        for field, wanted, found in (
            ("hidden_size", config.target_hidden_size, theirs.hidden_size),
            ("vocab_size", config.decoder.vocab_size, theirs.vocab_size),
            ("num_hidden_layers", config.target_layers or depth, depth),
            ("num_hidden_layers", depth if layers[0] >= 0 and layers[-1] < depth else "larger", depth),
        ):
            if wanted != found:
                raise ForedraftError(
                    f"{self.name} needs a target whose {field} is {wanted}, and that of {target.source.name} is "
                    f"{found}; use the model that it was made for."
                )

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        """Until the weights are downloaded, it is assumed to have an embedding of its own."""
        config, theirs, checkpoint = self.config, target.source, self._files.open_if_present(self._open)
        spec = self._spec_in(checkpoint)
        own = SizeRecorder(spec, checkpoint, backend, quantize=draft_quantization(backend))
        shared = SizeRecorder(theirs.config, theirs.header, backend, quantize=draft_quantization(backend))
        load_eagle_weights(own, config)
        targets_names = theirs.config.names.embedding, theirs.expected_head
        for (name, size), targets_name in zip(self._tables().items(), targets_names, strict=True):
            if checkpoint is None or f"{name}.weight" in checkpoint:
                own.matrix({name: size}, spec.hidden_size)
            else:
                shared.matrix({targets_name: size}, spec.hidden_size)
        return Needs(
            weight_bytes=own.nbytes,
            shared_bytes=shared.nbytes,
            page_bytes=backend.page_bytes(spec.cache),
            aux_hidden_layers=config.aux_hidden_layers(len(target.source.config.layers)),
            lookahead=1,
        )

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        self._draft_vocab(self._weights()[1])

    def load(self, request: LoadRequest) -> LoadedDrafter:
        config, backend, settings = self.config, request.backend, request.settings
        (spec, checkpoint), target = self._weights(), request.decoder.weights
        own = CheckpointLoader(spec, checkpoint, backend, quantize=draft_quantization(backend))

        def table(name: str, size: int, targets: Matrix) -> Matrix:
            """The checkpoint's own embedding or head, or else the target's."""
            if f"{name}.weight" in checkpoint:
                return own.matrix({name: size}, spec.hidden_size)
            if backend is request.decoder.backend:
                return targets
            theirs, weights = request.target.source.config, request.target.source.weights()
            name = head_name(theirs, weights) if name == spec.names.head else theirs.names.embedding
            loader = CheckpointLoader(theirs, weights, backend, quantize=draft_quantization(backend))
            return loader.matrix({name: size}, spec.hidden_size)

        parts = EagleParts(
            config=config,
            weights=load_eagle_weights(own, config),
            head=table(spec.names.head, config.draft_vocab_size, target.head),
            embedding=table(spec.names.embedding, spec.vocab_size, target.embedding),
            draft_vocab=self._draft_vocab(checkpoint),
        )
        runner = EagleRunner(EagleModel(parts, backend, request.pages))
        own_tables = [each for each in (parts.head, parts.embedding) if each not in (target.head, target.embedding)]
        return LoadedDrafter(
            drafter=EagleDrafter(runner, width=settings.width, lookup=LookupDrafter() if settings.lookup else None),
            weight_bytes=parts.weights.nbytes + sum(each.nbytes for each in own_tables),
            timed_pass=_timed_pass(parts, backend),
            runners=[runner],
            trained=True,
        )

    def _shapes(self, spec: ModelSpec) -> dict[str, list[int]]:
        """The tensors that the checkpoint must have, apart from the embedding and the head."""
        recorder = ShapeRecorder(spec)
        load_eagle_weights(recorder, self.config)
        return recorder.shapes

    def _tables(self) -> dict[str, int]:
        """The rows of the embedding and of the head."""
        spec = self.config.decoder
        return {spec.names.embedding: spec.vocab_size, spec.names.head: self.config.draft_vocab_size}

    def _open(self) -> Checkpoint:
        return self._gguf or Checkpoint(self.name, self._files.weight_paths())

    def _spec_in(self, checkpoint: Checkpoint | None) -> ModelSpec:
        """The authors' checkpoints have another name for the layer."""
        if checkpoint and "midlayer.hidden_norm.weight" in checkpoint:
            return replace(self.config.decoder, names=EagleNames(layers="midlayer"))
        return self.config.decoder

    def _weights(self) -> tuple[ModelSpec, Checkpoint]:
        """Download and open the weights, and refuse them if a tensor is missing or belongs to another variant."""
        config, checkpoint = self.config, self._open()
        spec = self._spec_in(checkpoint)
        shapes = self._shapes(spec)
        for name, size in self._tables().items():
            as_targets = (size, spec.hidden_size) == (spec.vocab_size, config.target_hidden_size)
            if f"{name}.weight" in checkpoint or not as_targets:
                shapes[f"{name}.weight"] = [size, spec.hidden_size]
        if unknown := checkpoint.names() - shapes.keys() - _UNUSED_TENSORS - {"d2t"}:
            raise ForedraftError(
                f"{self.name} has the tensor {min(unknown)}, which its settings do not call for; use a plain EAGLE-3 "
                "drafter with the config that it was saved with."
            )
        for name, shape in shapes.items():
            checkpoint.check(name, shape)
        return spec, checkpoint

    def _draft_vocab(self, checkpoint: Checkpoint) -> NDArray[np.int64] | None:
        """`d2t` gives each output of the head its token: as an id in GGUF, and as an offset in safetensors."""
        size, vocab_size = self.config.draft_vocab_size, self.config.decoder.vocab_size
        if size == vocab_size:
            return None
        tokens = checkpoint.read_integers("d2t", size) + (0 if self._gguf else np.arange(size))
        if not 0 <= tokens.min() <= tokens.max() < vocab_size or len(np.unique(tokens)) < size:
            raise ForedraftError(
                f"d2t of {self.name} does not lead to distinct tokens of the vocabulary; it must hold "
                f"{'ids, not offsets' if self._gguf else 'offsets, not ids'}."
            )
        return tokens


def _timed_pass(parts: EagleParts, backend: Backend) -> TimedPass:
    config, hidden = parts.config, parts.config.decoder.hidden_size

    def prepare(pages: int) -> Callable[[Rows], object]:
        model = EagleModel(parts, backend, pages)
        return lambda rows: model.run(rows, np.ones((len(rows), hidden), np.float32))

    return TimedPass(
        name="eagle3",
        shape=(hidden, config.draft_vocab_size, config.decoder.vocab_size),
        weight_bytes=parts.weights.layer.nbytes + parts.head.nbytes,
        backend=backend,
        prepare=prepare,
    )
