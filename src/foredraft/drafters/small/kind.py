"""Finds, checks and loads a small language model as a drafter."""

from dataclasses import replace
from typing import ClassVar, Self

from foredraft.cache.table import pages_for
from foredraft.cache.transient import TransientSize
from foredraft.drafters.loading.protocol import (
    LoadedDrafter,
    LoadRequest,
    Needs,
    Target,
    UnavailableError,
    draft_quantization,
)
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.timing import decoder_pass
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.small import window
from foredraft.drafters.small.drafter import TreeDrafter
from foredraft.drafters.small.excerpts import Excerpts
from foredraft.drafters.small.runner import DraftModelRunner
from foredraft.drafters.small.sampled_chain import SampledChainDrafter
from foredraft.errors import ForedraftError
from foredraft.models.decoder import Decoder
from foredraft.models.partners import find_partner
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cache_spec import is_transient, state_shapes
from foredraft.ops.protocol import Backend
from foredraft.text.tokenizer import OtherVocabularyError

_EXCERPTS = 4  # A CPU has few rows for drafts in a larger batch. Further long sequences are read whole, if that pays.


class SmallModelKind:
    """Implements `DraftSource` for any whole model that has the target's vocabulary."""

    kind: ClassVar[str] = "a whole model"
    runs_apart: ClassVar[bool] = True

    def __init__(self, model: ModelSource) -> None:
        self.name = model.name
        self.has_states = bool(state_shapes(model.config.cache))
        self._model = model

    @classmethod
    def open(cls, files: ModelFiles) -> Self:
        return cls(ModelSource(files))

    @classmethod
    def default_for(cls, target: Target) -> Self | None:
        name = find_partner(target.source, target.repays)
        return cls.open_default(name) if name else None

    @classmethod
    def open_default(cls, name: str) -> Self:
        try:
            return cls(ModelSource(name))
        except ForedraftError as error:
            raise UnavailableError("usual", name, error) from error

    def check(self, target: Target, settings: DraftSettings) -> None:
        try:
            target.tokenizer.check_drafter_files(self._model.vocabulary, self.name)
        except OtherVocabularyError as error:
            user = "Rejection sampling" if settings.rejection else f"The {settings.name} method"
            user = "A drafter with recurrent states" if self.has_states else user
            otherwise = "" if self.has_states else ", or use chain, tree or auto with acceptance by match"
            raise ForedraftError(f"{user} needs one vocabulary, and {error}{otherwise}.") from error

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        needs, pages = self.needs_on(backend), self._excerpt_pages(target, backend, settings)
        return replace(needs, weight_bytes=needs.weight_bytes + pages * needs.page_bytes)

    def needs_on(self, backend: Backend) -> Needs:
        """The memory of the model alone, which does not depend on its target."""
        cache = self._model.config.cache
        transient = tuple(filter(is_transient, cache)) if self.has_states else ()
        return Needs(
            weight_bytes=self._model.weight_bytes(backend, draft_quantization(backend)),
            page_bytes=backend.page_bytes(tuple(layer for layer in cache if layer not in transient)),
            transient=transient,
        )

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        self._model.weights()

    def load(self, request: LoadRequest) -> LoadedDrafter:
        settings, pages = request.settings, request.pages
        extra = self._excerpt_pages(request.target, request.backend, settings)
        decoder = self.load_decoder(request.backend, pages + extra, request.transient if self.has_states else None)
        excerpts = Excerpts(window.WindowCache(decoder, extra, first_page=pages)) if extra else None
        timed_pass = decoder_pass(decoder)
        runner = DraftModelRunner(decoder, request.decoder.config.vocab_size)
        lookup = LookupDrafter() if settings.lookup else None
        return LoadedDrafter(
            drafter=(
                SampledChainDrafter(runner)
                if settings.rejection
                else TreeDrafter(runner, width=settings.width, lookup=lookup, excerpts=excerpts)
            ),
            weight_bytes=decoder.nbytes,
            timed_pass=replace(timed_pass, window=excerpts.cache.window) if excerpts else timed_pass,
            runners=[runner],
            language_model=runner,
        )

    def load_decoder(self, backend: Backend, pages: int, transient: TransientSize | None = None) -> Decoder:
        weights = load_weights(self._model.config, self._model.weights(), backend, quantize=draft_quantization(backend))
        return Decoder(self._model.config, weights, backend, pages, transient=transient)

    def _excerpt_pages(self, target: Target, backend: Backend, settings: DraftSettings) -> int:
        """The pages for windows of long sequences. Rejection sampling reads all, so that a seed's reply repeats."""
        reads_all = backend.accelerated or self.has_states or settings.rejection
        if reads_all or target.source.config.max_positions <= window.CPU_WINDOW:
            return 0
        return _EXCERPTS * pages_for(window.CPU_WINDOW + 2 * window.DRAFT_ROOM)
