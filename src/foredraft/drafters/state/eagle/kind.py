"""Finds, checks and loads an EAGLE-3 drafter.

No published checkpoint has run with its real weights. On small random weights, the layouts in safetensors were compared
with EAGLE cb7e084, SpecForge a6b6b02, speculators c05b95b, DeepSpec afdfa7c and vLLM 0.32, and GGUF files only with the
tests' own oracle.

EAGLE-1 and 2, P-EAGLE, more than one layer, and a layer that is not Llama's or Qwen3's are refused.
"""

from collections.abc import Callable
from typing import ClassVar

from foredraft.drafters.loading.borrowing import DrafterLoader, DrafterReader, DrafterSizes
from foredraft.drafters.loading.draft_vocab import DraftVocab
from foredraft.drafters.loading.protocol import LoadedDrafter, LoadRequest, Needs, Target, draft_quantization
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.timing import TimedPass
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.state.drafter import StateDrafter
from foredraft.drafters.state.eagle.checkpoint import EagleSource
from foredraft.drafters.state.eagle.config import EagleConfig
from foredraft.drafters.state.eagle.model import EagleModel, EagleParts
from foredraft.drafters.state.eagle.weights import load_eagle_weights
from foredraft.drafters.state.model import timed
from foredraft.ops.protocol import Backend, Matrix


class EagleKind(EagleSource):
    """Implements `DraftSource` for an EAGLE-3 checkpoint in safetensors or GGUF."""

    runs_apart: ClassVar[bool] = True

    def check(self, target: Target, settings: DraftSettings) -> None:
        self.check_shape(target.source)

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs:
        """Until the weights are downloaded, it is assumed to have an embedding and a head of its own."""
        checkpoint, quantize = self.files.open_if_present(self._open_weights), draft_quantization(backend)
        spec = self.spec_in(checkpoint)
        tables = spec.names.embedding, spec.names.head
        sizes = DrafterSizes(spec, checkpoint, target.source, backend, quantize=quantize, assumed=tables)
        _load_parts(self.config, sizes, draft_vocab=None)
        return Needs(
            weight_bytes=sizes.weight_bytes,
            shared_bytes=sizes.shared_bytes,
            page_bytes=backend.page_bytes(spec.cache),
            aux_hidden_layers=self.config.aux_hidden_layers(len(target.source.config.layers)),
            lookahead=1,
        )

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        self.draft_vocab(self.weights())

    def load(self, request: LoadRequest) -> LoadedDrafter:
        backend, settings, target = request.backend, request.settings, request.decoder.weights
        checkpoint, quantize, shared = self.weights(), draft_quantization(backend), request.shared_weights
        spec = self.spec_in(checkpoint)
        loader = DrafterReader(spec, checkpoint, request.target.source, backend, quantize=quantize, shared=shared)
        parts = _load_parts(self.config, loader, self.draft_vocab(checkpoint))
        model = EagleModel(parts, backend, request.pages)
        own_tables = [each for each in (parts.head, parts.embedding) if each not in (target.head, target.embedding)]
        return LoadedDrafter(
            drafter=StateDrafter(model, width=settings.width, lookup=LookupDrafter() if settings.lookup else None),
            weight_bytes=parts.weights.nbytes + sum(each.nbytes for each in own_tables),
            timed_pass=_timed_pass(parts, backend),
            runners=[model],
            paged=[model.cache],
            sources=checkpoint.paths,
            trained=True,
        )


def _load_parts(config: EagleConfig, loader: DrafterLoader, draft_vocab: DraftVocab | None) -> EagleParts:
    """The embedding and the head are the checkpoint's own, or else the target's."""
    own, spec = loader.own, loader.own.spec

    def table(name: str, size: int, borrow: Callable[[], Matrix]) -> Matrix:
        return own.matrix({name: size}, spec.hidden_size) if loader.stores(name) else borrow()

    return EagleParts(
        config=config,
        weights=load_eagle_weights(own, config),
        head=table(spec.names.head, config.draft_vocab_size, loader.borrow_head),
        embedding=table(spec.names.embedding, spec.vocab_size, loader.borrow_embedding),
        draft_vocab=draft_vocab,
    )


def _timed_pass(parts: EagleParts, backend: Backend) -> TimedPass:
    config, hidden = parts.config, parts.config.decoder.hidden_size
    return TimedPass(
        name="eagle3",
        shape=(hidden, config.draft_vocab_size, config.decoder.vocab_size),
        weight_bytes=parts.weights.layer.nbytes + parts.head.nbytes,
        backend=backend,
        prepare=timed(lambda pages: EagleModel(parts, backend, pages)),
    )
