"""Finds, checks and loads a small language model whose tokenizer is not the target's."""

import logging
from dataclasses import replace
from functools import cached_property
from typing import Self

from foredraft.drafters.loading.protocol import LoadedDrafter, LoadRequest, Needs, Target
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.timing import decoder_pass
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.small.kind import SmallModelKind
from foredraft.drafters.small.translating.drafter import TranslatingDrafter
from foredraft.drafters.small.translating.runner import TranscriptRunner
from foredraft.drafters.small.translating.translator import Translator
from foredraft.errors import ForedraftError
from foredraft.models.partners import SmallModel, is_worth_running
from foredraft.ops.protocol import Backend
from foredraft.text.tokenizer import Tokenizer

FALLBACK, _FALLBACK_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", SmallModel(135e6, 30, translates=True)
_PAGES_PER_TARGET_PAGE = 1.5  # A small vocabulary takes more tokens for the same text.


class TranslatingKind(SmallModelKind):
    """Implements `DraftSource` for any whole model, whatever its tokenizer."""

    _is_fallback = False

    @classmethod
    def default_for(cls, target: Target) -> Self | None:
        if not is_worth_running(_FALLBACK_SIZE, target.source, target.repays):
            return None
        source = cls.open_default(FALLBACK)
        source._is_fallback = True
        return source

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._model.vocabulary, self.name)

    def check(self, target: Target, settings: DraftSettings) -> None:
        if self.has_states:
            raise ForedraftError(
                f"{self.name} has recurrent states, so it can draft only for a model with its own tokenizer; drop "
                "draft, or name a model without them."
            )
        if settings.rejection:
            raise ForedraftError(
                f"Rejection sampling needs one vocabulary, and {self.name} has another tokenizer than "
                f"{target.source.name}; drop acceptance, or name a draft model with the same tokenizer."
            )
        if self._tokenizer.size > self._model.config.vocab_size:
            raise ForedraftError(f"The tokenizer of {self.name} has more tokens than its model; use another drafter.")

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        needs = self.needs_on(backend)
        return replace(needs, page_bytes=int(_PAGES_PER_TARGET_PAGE * needs.page_bytes))

    def load(self, request: LoadRequest) -> LoadedDrafter:
        target, settings, pages = request.target, request.settings, int(_PAGES_PER_TARGET_PAGE * request.pages)
        decoder = self.load_decoder(request.backend, pages)
        runner = TranscriptRunner(decoder, pages)
        drafter = TranslatingDrafter(
            runner,
            Translator(target.tokenizer, self._tokenizer, target.tokenizer.end_tokens(target.source.config)),
            target.source.config.vocab_size,
            width=settings.width,
            lookup=LookupDrafter() if settings.lookup else None,
        )
        if self._is_fallback:
            logging.getLogger("foredraft").warning(
                "Drafting with %s, which can serve any model; name another drafter with draft.", self.name
            )
        timed_pass = replace(decoder_pass(decoder), window=runner.window)
        return LoadedDrafter(drafter=drafter, weight_bytes=decoder.nbytes, timed_pass=timed_pass)
