"""Finds, checks and loads a Gemma 4 assistant.

No published one has run. Small random ones, in safetensors and GGUF, were compared with transformers' layers.
"""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from foredraft.cache.kv import KVCache
from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.loading.draft_vocab import DraftVocab
from foredraft.drafters.loading.protocol import LoadedDrafter, LoadRequest, Needs, Target, draft_quantization
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.timing import TimedPass
from foredraft.drafters.loading.trained import TrainedSource, check_tensors, shapes_read_by
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.state.assistant.config import (
    GGUF_ARCHITECTURE,
    MODEL_TYPES,
    AssistantConfig,
    parse_assistant_config,
)
from foredraft.drafters.state.assistant.head import Head
from foredraft.drafters.state.assistant.model import AssistantModel, load_assistant_weights
from foredraft.drafters.state.drafter import StateDrafter
from foredraft.drafters.state.model import timed
from foredraft.errors import ForedraftError
from foredraft.models.decoder import FINAL_STATES
from foredraft.models.loaders import CheckpointLoader
from foredraft.models.sizes import SizeRecorder
from foredraft.models.source import prefixed
from foredraft.models.weights import head_name
from foredraft.ops.protocol import Backend

if TYPE_CHECKING:
    from foredraft.checkpoints.gguf.file import GgufFile


class AssistantKind(TrainedSource[AssistantConfig]):
    """Implements `DraftSource` for an assistant in safetensors or GGUF."""

    kind: ClassVar[str] = "a Gemma 4 assistant"
    runs_apart: ClassVar[bool] = False
    gguf_architecture = GGUF_ARCHITECTURE

    def check(self, target: Target, settings: DraftSettings) -> None:
        config, theirs = self.config, target.source.config
        fits = (config.target_hidden_size, config.decoder.vocab_size) == (theirs.hidden_size, theirs.vocab_size)
        if not fits or theirs.architecture not in MODEL_TYPES.values():
            raise ForedraftError(
                f"{self.name} needs a Gemma 4 whose hidden_size is {config.target_hidden_size}, which "
                f"{target.source.name} is not; use the model that it was made for."
            )
        with prefixed(self.name):
            config.spec_for(theirs)

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        spec, checkpoint = self.config.spec_for(target.source.config), self.files.open_if_present(self._open_weights)
        recorder = SizeRecorder(spec, checkpoint, backend, quantize=draft_quantization(backend))
        load_assistant_weights(recorder, self.config)
        recorder.matrix({head_name(spec, None): spec.vocab_size}, spec.hidden_size)
        return Needs(weight_bytes=recorder.nbytes, aux_hidden_layers=FINAL_STATES)

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        checkpoint, spec = self._open_weights(), self.config.spec_for(target.source.config)
        check_tensors(checkpoint, shapes_read_by(lambda loader: load_assistant_weights(loader, self.config), spec))
        checkpoint.check(f"{head_name(spec, checkpoint)}.weight", [spec.vocab_size, spec.hidden_size])
        self._ordering(checkpoint)

    def load(self, request: LoadRequest) -> LoadedDrafter:
        config, backend, settings, target = self.config, request.backend, request.settings, request.decoder
        spec, checkpoint = config.spec_for(request.target.source.config), self._open_weights()
        loader = CheckpointLoader(spec, checkpoint, backend, quantize=draft_quantization(backend))
        weights, tokens = load_assistant_weights(loader, config), self._ordering(checkpoint)
        head = Head(loader.some_rows(head_name(spec, checkpoint), [spec.vocab_size, spec.hidden_size], tokens), tokens)

        def scratch(pages: int) -> AssistantModel:
            return AssistantModel(config, weights, head, target, KVCache(target.config.cache, pages, backend))

        model = AssistantModel(config, weights, head, target, target.cache)
        return LoadedDrafter(
            drafter=StateDrafter(model, width=settings.width, lookup=LookupDrafter() if settings.lookup else None),
            weight_bytes=weights.nbytes + head.matrix.nbytes,
            timed_pass=TimedPass(
                name="assistant",
                shape=(spec.hidden_size, spec.vocab_size, *(config.clusters or ())),
                weight_bytes=weights.nbytes,
                backend=backend,
                prepare=timed(scratch),
                page_bytes=backend.page_bytes(target.config.cache),
                vocab_size=spec.vocab_size,
            ),
            runners=[model],
            trained=True,
        )

    @staticmethod
    def _recognises(config: Json) -> bool:
        return str(config.get("model_type")) in MODEL_TYPES

    def _parse(self, config: Json) -> AssistantConfig:
        return parse_assistant_config(config)

    def _read_gguf(self, file: "GgufFile") -> tuple[AssistantConfig, Checkpoint]:
        from foredraft.drafters.state.assistant.gguf import read_assistant_gguf

        return read_assistant_gguf(self.name, file)

    def _ordering(self, checkpoint: Checkpoint) -> DraftVocab:
        """All tokens, cluster after cluster."""
        every = np.arange(self.config.decoder.vocab_size)
        if not self.config.clusters:
            return every
        ordering = checkpoint.read_integers("masked_embedding.token_ordering", len(every))
        if not np.array_equal(np.sort(ordering), every):
            raise ForedraftError(f"token_ordering of {self.name} does not list each token once; download it again.")
        return ordering
