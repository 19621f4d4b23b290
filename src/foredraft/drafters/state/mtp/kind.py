"""Finds, checks and loads an MTP head.

No published one has run. Small random ones, in safetensors and GGUF, were compared with transformers' layers.
"""

from typing import ClassVar, Self

from foredraft.drafters.loading.protocol import LoadedDrafter, LoadRequest, Needs, Target, draft_quantization
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.timing import TimedPass
from foredraft.drafters.loading.trained import check_tensors, shapes_read_by
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.state.drafter import StateDrafter
from foredraft.drafters.state.model import timed
from foredraft.drafters.state.mtp.model import MtpModel, load_mtp_weights
from foredraft.drafters.state.mtp.shortlist import FIXED_BLOCKS
from foredraft.errors import ForedraftError
from foredraft.models.loaders import CheckpointLoader
from foredraft.models.sizes import SizeRecorder
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.models.views import with_views
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import block_count


class MtpKind:
    """Implements `DraftSource` for the MTP head of a model: the target's own, or one in a GGUF file of its own."""

    kind: ClassVar[str] = "an MTP head"
    runs_apart: ClassVar[bool] = False

    def __init__(self, model: ModelSource) -> None:
        self.name = f"the MTP head of {model.name}"
        self._model = model
        self._spec = model.config.mtp_spec()

    @classmethod
    def open(cls, files: ModelFiles) -> Self | None:
        try:
            model = ModelSource(files)
        except ForedraftError:  # The small model's kind reports that.
            return None
        return cls(model) if model.config.mtp_layer else None

    @classmethod
    def default_for(cls, target: Target) -> Self | None:
        return cls(target.source) if target.source.config.mtp_layer else None

    def check(self, target: Target, settings: DraftSettings) -> None:
        for field in ("architecture", "hidden_size", "vocab_size"):
            if (wanted := getattr(self._spec, field)) != (found := getattr(target.source.config, field)):
                raise ForedraftError(
                    f"{target.source.name} has the {field} {found}, and {self.name} needs {wanted}; drop draft, or "
                    "use the model that it was made for."
                )

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        recorder = SizeRecorder(self._spec, self._model.header, backend, quantize=draft_quantization(backend))
        return Needs(
            weight_bytes=load_mtp_weights(recorder).nbytes,
            page_bytes=backend.page_bytes(self._spec.cache),
            aux_hidden_layers=[len(target.source.config.layers) - 1],
            lookahead=1,
        )

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        checkpoint = with_views(self._model.weights(), self._spec)
        if f"{self._spec.names.mtp_fuse}.weight" not in checkpoint:
            raise ForedraftError("The checkpoint was saved without that head; name the original model with draft.")
        check_tensors(checkpoint, shapes_read_by(load_mtp_weights, self._spec))

    def load(self, request: LoadRequest) -> LoadedDrafter:
        spec, backend, settings, target = self._spec, request.backend, request.settings, request.decoder.weights
        loader = CheckpointLoader(spec, self._model.weights(), backend, quantize=draft_quantization(backend))
        weights = load_mtp_weights(loader)
        model = MtpModel(spec, weights, target, backend, request.pages)
        blocks = block_count(spec.vocab_size)
        head_bytes = target.head.nbytes * min(blocks, FIXED_BLOCKS) // blocks
        return LoadedDrafter(
            drafter=StateDrafter(model, width=settings.width, lookup=LookupDrafter() if settings.lookup else None),
            weight_bytes=weights.nbytes,
            timed_pass=TimedPass(
                name="mtp",
                shape=(spec.hidden_size, spec.vocab_size),
                weight_bytes=weights.layer.active_bytes + weights.fuse.nbytes + head_bytes,
                backend=backend,
                prepare=timed(lambda pages: MtpModel(spec, weights, target, backend, pages)),
                vocab_size=spec.vocab_size,
            ),
            runners=[model],
            paged=[model.cache],
            sources=self._model.files.paths(),
            trained=True,
        )
