"""An EAGLE-3 drafter's files, and whether they suit a target."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.files import is_eagle_drafter
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.loading.draft_vocab import D2T, DraftVocab, is_within, read_d2t
from foredraft.drafters.loading.trained import TrainedSource, check_tensors, shapes_read_by
from foredraft.drafters.state.eagle.config import GGUF_ARCHITECTURE, EagleConfig, EagleNames, parse_eagle_config
from foredraft.drafters.state.eagle.weights import load_eagle_weights
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.models.spec import ModelSpec

if TYPE_CHECKING:
    from foredraft.checkpoints.gguf.file import GgufFile

_UNUSED_TENSORS = {"t2d", "verifier_lm_head.weight", "verifier_norm.weight", "rope_freqs.weight"}


class EagleSource(TrainedSource[EagleConfig]):
    kind: ClassVar[str] = "an EAGLE-3 drafter"
    gguf_architecture = GGUF_ARCHITECTURE

    def check_shape(self, target: ModelSource) -> None:
        config, theirs, depth = self.config, target.config, len(target.config.layers)
        layers = config.aux_hidden_layers(depth)
        sizes = [
            ("hidden_size", config.target_hidden_size, theirs.hidden_size),
            ("vocab_size", config.decoder.vocab_size, theirs.vocab_size),
            ("num_hidden_layers", config.target_layers, depth),
            ("num_hidden_layers", depth if layers[0] >= 0 and layers[-1] < depth else "larger", depth),
        ]
        self._check_sizes(target, sizes)

    def spec_in(self, checkpoint: Checkpoint | None) -> ModelSpec:
        """The authors' checkpoints have another name for the layer."""
        if checkpoint and "midlayer.hidden_norm.weight" in checkpoint:
            return replace(self.config.decoder, names=EagleNames(layers="midlayer"))
        return self.config.decoder

    def weights(self) -> Checkpoint:
        """Download and open the weights, and refuse them if a tensor is missing or belongs to another variant."""
        config, checkpoint = self.config, self._open_weights()
        spec = self.spec_in(checkpoint)
        shapes = shapes_read_by(lambda loader: load_eagle_weights(loader, config), spec)
        for name, size in ((spec.names.embedding, spec.vocab_size), (spec.names.head, config.draft_vocab_size)):
            may_borrow = (size, spec.hidden_size) == (spec.vocab_size, config.target_hidden_size)
            if f"{name}.weight" in checkpoint or not may_borrow:
                shapes[f"{name}.weight"] = [size, spec.hidden_size]
        self._refuse_unknown(
            checkpoint.names() - shapes.keys() - _UNUSED_TENSORS - {D2T},
            "which its settings do not call for; use a plain EAGLE-3 drafter with the config that it was saved with",
        )
        check_tensors(checkpoint, shapes)
        return checkpoint

    def draft_vocab(self, checkpoint: Checkpoint) -> DraftVocab | None:
        """The token of each output of the head, unless it covers the whole vocabulary."""
        size, vocab_size = self.config.draft_vocab_size, self.config.decoder.vocab_size
        if size == vocab_size:
            return None
        tokens = read_d2t(self.files, checkpoint, size)
        if not is_within(tokens, vocab_size) or len(np.unique(tokens)) < size:
            raise ForedraftError(
                f"d2t of {self.name} does not lead to distinct tokens of the vocabulary; it must hold "
                f"{'ids, not offsets' if self.files.gguf else 'offsets, not ids'}."
            )
        return tokens

    @staticmethod
    def _recognises(config: Json) -> bool:
        return is_eagle_drafter(config)

    def _parse(self, config: Json) -> EagleConfig:
        return parse_eagle_config(config)

    def _read_gguf(self, file: "GgufFile") -> tuple[EagleConfig, Checkpoint]:
        from foredraft.drafters.state.eagle.gguf import read_eagle_gguf

        return read_eagle_gguf(self.name, file)
