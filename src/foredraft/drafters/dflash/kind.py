"""Finds, checks and loads a DFlash drafter, or the pair of them that D²SD uses."""

from collections.abc import Sequence
from typing import ClassVar

from foredraft.drafters.dflash.d2sd import D2SDDrafter
from foredraft.drafters.dflash.drafter import DFlashDrafter, DFlashProposer
from foredraft.drafters.dflash.model import BlockModel
from foredraft.drafters.dflash.source import BlockSource
from foredraft.drafters.dflash.weights import load_block_model
from foredraft.drafters.lookup import LookupDrafter
from foredraft.drafters.settings import DraftSettings
from foredraft.drafters.source import LoadedDrafter, LoadRequest, Needs, Target, draft_quantization
from foredraft.drafters.timing import TimedPass
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles
from foredraft.models.weights import estimate_bytes
from foredraft.ops.protocol import Backend


class DFlashKind(BlockSource):
    """Implements `DraftSource` for a block drafter's checkpoint."""

    runs_apart: ClassVar[bool] = True

    def checkpoints(self, settings: DraftSettings) -> list[BlockSource]:
        """This checkpoint, followed by the second drafter's if the method is D²SD."""
        if not settings.branches:
            return [self]
        second = self.second() if settings.second is None else BlockSource.open(ModelFiles(settings.second))
        if second is None:
            other = f"{settings.second} is a whole model or another kind of drafter"
            training = f", or make one with `foredraft train --method {settings.name} --init`" * (not self.untrainable)
            raise ForedraftError(
                f"{settings.name} needs a second block drafter, and "
                f"{f'{self.name} has none' if settings.second is None else other}; use the dflash method{training}."
            )
        if second.config.aux_hidden_layers != self.config.aux_hidden_layers:
            raise ForedraftError(
                f"The target_layer_ids of {second.name} differ from those of {self.name}; use drafters that were "
                "trained together."
            )
        if second.config.markov_rank or second.config.selector:
            raise ForedraftError(
                f"{second.name} has {second.config.variant}, which {settings.name} cannot use in a second drafter; use "
                "the dflash method."
            )
        return [self, second]

    def check(self, target: Target, settings: DraftSettings) -> None:
        for checkpoint in self.checkpoints(settings):
            checkpoint.check_shape(target.source, target.tokenizer.digest)
            checkpoint.check_depth(settings)

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        checkpoints, quantize = self.checkpoints(settings), draft_quantization(backend)
        return Needs(
            weight_bytes=sum(estimate_bytes(c.parameter_count, c.config.decoder, quantize) for c in checkpoints),
            page_bytes=sum(backend.page_bytes(c.config.decoder.cache) for c in checkpoints),
            aux_hidden_layers=self.config.aux_hidden_layers,
        )

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        for checkpoint in self.checkpoints(settings):
            checkpoint.weights()
        self.check_weights(target.source)

    def load(self, request: LoadRequest) -> LoadedDrafter:
        target, backend, quantize = request.decoder, request.backend, draft_quantization(request.backend)
        embedding = target.weights.embedding if backend is target.backend else None
        models = [
            load_block_model(checkpoint, request.target.source, embedding, backend, request.pages, quantize=quantize)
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
                prepare=lambda pages: first.with_cache(pages).run,
            ),
            runners=drafter.proposers,
            trained=True,
        )


def make_drafter(settings: DraftSettings, vocabulary: int, models: Sequence[BlockModel]) -> DFlashDrafter:
    """DFlash's drafter for one model, or D²SD's for two. `vocabulary` is the size of the target's."""
    lookup = LookupDrafter() if settings.lookup else None
    first, *second = (DFlashProposer(model, vocabulary, width=settings.width, lookup=lookup) for model in models)
    if second:
        return D2SDDrafter(first, second[0], branches=settings.branches, fixed=settings.always_branch)
    return DFlashDrafter(first, lookup)
