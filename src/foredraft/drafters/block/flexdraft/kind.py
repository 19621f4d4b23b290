"""Finds, checks and loads a FlexDraft drafter.

The authors' weights have not run. Their layout was compared, on small random weights, with masks run through
transformers' layers.
"""

from typing import ClassVar

from foredraft.drafters.block.flexdraft.checkpoint import FlexSource
from foredraft.drafters.block.flexdraft.drafter import FlexDrafter
from foredraft.drafters.block.flexdraft.parallel import ParallelFlexDrafter
from foredraft.drafters.block.flexdraft.runner import FlexRunner
from foredraft.drafters.block.flexdraft.weights import flex_model_bytes, load_flex_model
from foredraft.drafters.loading.protocol import LoadedDrafter, LoadRequest, Needs, Target, draft_quantization
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.ops.protocol import Backend


class FlexDraftKind(FlexSource):
    """Implements `DraftSource` for a FlexDraft checkpoint, which runs in the target's own layers and KV cache."""

    runs_apart: ClassVar[bool] = False

    def check(self, target: Target, settings: DraftSettings) -> None:
        self.check_shape(target.source, target.tokenizer.digest)
        self.check_depth(settings)

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        return Needs(weight_bytes=flex_model_bytes(self, target.source, backend, draft_quantization(backend)))

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        self.check_weights(target.source)

    def load(self, request: LoadRequest) -> LoadedDrafter:
        target, settings = request.decoder, request.settings
        model = load_flex_model(self, request.target.source, target, quantize=draft_quantization(request.backend))
        lookup = LookupDrafter() if settings.lookup else None
        runner = FlexRunner(model, target.config.vocab_size)
        return LoadedDrafter(
            drafter=(
                FlexDrafter(runner, lookup, settings)
                if settings.mode == "sequential"
                else ParallelFlexDrafter(runner, lookup, settings)
            ),
            weight_bytes=model.nbytes,
            timed_pass=runner.timed_pass(masks_only=False),
            runners=[runner],
            trained=True,
        )
