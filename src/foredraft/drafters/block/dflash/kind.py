"""Finds, checks and loads a DFlash drafter, or the one or two that D²SD uses.

No published checkpoint has run with its real weights, and a wrong layer index would only lower the acceptance rate. So
each layout was compared with other code on small random weights:

    DFlash and DSpark, original or from a trainer   SpecForge, DeepSpec and speculators
    Muse Glimmer's DFlash                           transformers
    the original DFlash2                            vLLM's layers
    speculators' DFlash2, and GGUF files            only the tests' own oracle

These variants are refused: Gemma's and LFM2's layers, gated and recurrent Markov heads, Domino, `use_swa`, attention
sinks, interleaved RoPE, `attention_value_scale`, `logit_scale` and `mask_embedding.pt`.
"""

from collections.abc import Sequence
from typing import ClassVar

from foredraft.drafters.block.d2sd import D2SDDrafter
from foredraft.drafters.block.dflash.checkpoint import BlockSource
from foredraft.drafters.block.dflash.model import BlockModel
from foredraft.drafters.block.dflash.runner import DFlashRunner
from foredraft.drafters.block.dflash.weights import block_model_sizes, load_block_model
from foredraft.drafters.block.drafter import BlockDrafter
from foredraft.drafters.loading.protocol import LoadedDrafter, LoadRequest, Needs, Target, draft_quantization
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.timing import TimedPass
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles
from foredraft.ops.protocol import Backend


class DFlashKind(BlockSource):
    """Implements `DraftSource` for a block drafter's checkpoint."""

    runs_apart: ClassVar[bool] = True

    def checkpoints(self, settings: DraftSettings) -> list[BlockSource]:
        """This checkpoint, followed by a second drafter's if the method is D²SD and there is one."""
        if not settings.branches:
            return [self]
        if settings.second is None:
            second = self.second()
        elif (second := BlockSource.open(ModelFiles(settings.second))) is None:
            raise ForedraftError(
                f"{settings.second} is a whole model or another kind of drafter, and second takes a block drafter; "
                "drop second."
            )
        if second is None:
            return [self]
        if second.config.aux_hidden_layers != self.config.aux_hidden_layers:
            raise ForedraftError(
                f"The target_layer_ids of {second.name} differ from those of {self.name}; use drafters that were "
                "trained together."
            )
        return [self, second]

    def check(self, target: Target, settings: DraftSettings) -> None:
        for checkpoint in self.checkpoints(settings):
            checkpoint.check_shape(target.source, target.tokenizer.digest)
            checkpoint.check_depth(settings)

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        checkpoints, quantize = self.checkpoints(settings), draft_quantization(backend)
        sizes = [block_model_sizes(checkpoint, target.source, backend, quantize) for checkpoint in checkpoints]
        return Needs(
            weight_bytes=sum(each.weight_bytes for each in sizes),
            shared_bytes=sum(each.shared_bytes for each in sizes),
            page_bytes=sum(backend.page_bytes(c.config.decoder.cache) for c in checkpoints),
            aux_hidden_layers=self.config.aux_hidden_layers,
        )

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        for checkpoint in self.checkpoints(settings):
            checkpoint.weights()
        self.check_weights(target.source)

    def load(self, request: LoadRequest) -> LoadedDrafter:
        target, backend, quantize = request.decoder, request.backend, draft_quantization(request.backend)
        shared = request.shared_weights
        models = [
            load_block_model(checkpoint, request.target.source, shared, backend, request.pages, quantize=quantize)
            for checkpoint in self.checkpoints(request.settings)
        ]
        drafter, first = make_drafter(request.settings, target.config.vocab_size, models), models[0]
        return LoadedDrafter(
            drafter=drafter,
            weight_bytes=sum(model.nbytes for model in models),
            timed_pass=TimedPass(
                name="dflash",
                shape=(self.config.hidden_size, self.parameter_count),
                weight_bytes=first.nbytes,
                backend=backend,
                prepare=lambda pages: first.with_cache(pages).forward,
            ),
            runners=[drafter.runner],
            paged=[model.cache for model in models],
            sources=[path for each in self.checkpoints(request.settings) for path in each.files.paths()],
            trained=True,
        )


def make_drafter(settings: DraftSettings, vocabulary: int, models: Sequence[BlockModel]) -> BlockDrafter:
    """DFlash's drafter, or D²SD's if the settings have branches. `vocabulary` is the size of the target's.

    D²SD's second pass is made by the last of the models, which is the first again if there is only one.
    """
    lookup = LookupDrafter() if settings.lookup else None
    runners = [DFlashRunner(model, vocabulary) for model in dict.fromkeys(models)]
    if not settings.branches:
        return BlockDrafter(runners[0], width=settings.width, lookup=lookup)
    return D2SDDrafter(
        runners[0],
        runners[-1],
        width=settings.width,
        lookup=lookup,
        branches=settings.branches,
        fixed=settings.always_branch,
    )
