"""Finds, checks and loads a Gemma 4 assistant."""

from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from foredraft.cache.kv import KVCache
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.source import LoadedDrafter, LoadRequest, Needs, Target, draft_quantization
from foredraft.drafters.loading.timing import TimedPass
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.state.assistant.config import MODEL_TYPES, AssistantConfig, parse_assistant_config
from foredraft.drafters.state.assistant.drafter import AssistantDrafter, AssistantRunner
from foredraft.drafters.state.assistant.model import AssistantModel, Head, load_assistant_weights
from foredraft.errors import ForedraftError
from foredraft.models.decoder import FINAL_STATES
from foredraft.models.loaders import CheckpointLoader, ShapeRecorder
from foredraft.models.sizes import SizeRecorder
from foredraft.models.source import ModelFiles, prefixed
from foredraft.models.weights import head_name
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import Rows


class AssistantKind:
    """Implements `DraftSource` for an assistant in safetensors or GGUF."""

    kind: ClassVar[str] = "a Gemma 4 assistant"
    runs_apart: ClassVar[bool] = False

    def __init__(self, files: ModelFiles, config: AssistantConfig, gguf: Checkpoint | None = None) -> None:
        self.name = files.name
        self._config = config
        self._files = files
        self._gguf = gguf

    @classmethod
    def open(cls, files: ModelFiles) -> Self | None:
        if not files.gguf:
            if str(files.json.get("model_type")) not in MODEL_TYPES:
                return None
            with prefixed(files.name):
                return cls(files, parse_assistant_config(files.json))
        # The gguf library is slow to import, and other formats do not need it.
        from foredraft.checkpoints.gguf.file import read_gguf
        from foredraft.drafters.state.assistant.gguf import LAYOUT, read_assistant_gguf

        if (file := read_gguf(files.gguf)).metadata.get("general.architecture") != LAYOUT.architecture:
            return None
        with prefixed(files.name):
            return cls(files, *read_assistant_gguf(files.name, file))

    @classmethod
    def default_for(cls, target: Target) -> None:
        """None is bundled. The family lists those that were published for its checkpoints."""

    def check(self, target: Target, settings: DraftSettings) -> None:
        config, theirs = self._config, target.source.config
        fits = (config.target_hidden_size, config.decoder.vocab_size) == (theirs.hidden_size, theirs.vocab_size)
        if not fits or theirs.architecture not in MODEL_TYPES.values():
            raise ForedraftError(
                f"{self.name} needs a Gemma 4 whose hidden_size is {config.target_hidden_size}, which "
                f"{target.source.name} is not; use the model that it was made for."
            )
        with prefixed(self.name):
            config.spec_for(theirs)

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        spec, checkpoint = self._config.spec_for(target.source.config), self._files.open_if_present(self._weights)
        recorder = SizeRecorder(spec, checkpoint, backend, quantize=draft_quantization(backend))
        load_assistant_weights(recorder, self._config)
        recorder.matrix({head_name(spec, None): spec.vocab_size}, spec.hidden_size)
        return Needs(weight_bytes=recorder.nbytes, aux_hidden_layers=FINAL_STATES)

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        checkpoint, spec = self._weights(), self._config.decoder
        for name, shape in self._shapes(target).items():
            checkpoint.check(name, shape)
        checkpoint.check(f"{head_name(spec, checkpoint)}.weight", [spec.vocab_size, spec.hidden_size])
        self._ordering(checkpoint)

    def load(self, request: LoadRequest) -> LoadedDrafter:
        config, backend, settings, target = self._config, request.backend, request.settings, request.decoder
        spec, checkpoint = config.spec_for(request.target.source.config), self._weights()
        loader = CheckpointLoader(spec, checkpoint, backend, quantize=draft_quantization(backend))
        weights, tokens = load_assistant_weights(loader, config), self._ordering(checkpoint)
        head = Head(loader.some_rows(head_name(spec, checkpoint), [spec.vocab_size, spec.hidden_size], tokens), tokens)

        def prepare(pages: int) -> Callable[[Rows], object]:
            scratch = AssistantModel(config, weights, head, target, KVCache(target.config.cache, pages, backend))
            return lambda rows: scratch.run(rows, np.ones((len(rows), config.target_hidden_size), np.float32))

        runner = AssistantRunner(AssistantModel(config, weights, head, target, target.cache))
        return LoadedDrafter(
            drafter=AssistantDrafter(runner, width=settings.width, lookup=LookupDrafter() if settings.lookup else None),
            weight_bytes=weights.nbytes + head.matrix.nbytes,
            timed_pass=TimedPass(
                name="assistant",
                shape=(spec.hidden_size, spec.vocab_size, *(config.clusters or ())),
                weight_bytes=weights.nbytes,
                backend=backend,
                prepare=prepare,
                page_bytes=backend.page_bytes(target.config.cache),
                vocab_size=spec.vocab_size,
            ),
            runners=[runner],
            trained=True,
        )

    def _weights(self) -> Checkpoint:
        return self._gguf or Checkpoint(self.name, self._files.weight_paths())

    def _shapes(self, target: Target) -> dict[str, list[int]]:
        """The tensors that the checkpoint must have, apart from the head."""
        recorder = ShapeRecorder(self._config.spec_for(target.source.config))
        load_assistant_weights(recorder, self._config)
        return recorder.shapes

    def _ordering(self, checkpoint: Checkpoint) -> NDArray[np.int64]:
        """All tokens, cluster after cluster."""
        every = np.arange(self._config.decoder.vocab_size)
        if not self._config.clusters:
            return every
        ordering = checkpoint.read_integers("masked_embedding.token_ordering", len(every))
        if not np.array_equal(np.sort(ordering), every):
            raise ForedraftError(f"token_ordering of {self.name} does not list each token once; download it again.")
        return ordering
