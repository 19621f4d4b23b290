"""From names and settings to a running engine. Whatever can be refused is refused before weights download."""

import logging
import os
from dataclasses import dataclass

from foredraft.assembly import Hardware, assemble
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.step import Engine
from foredraft.errors import ForedraftError
from foredraft.methods import Method
from foredraft.model.cache import pages_for
from foredraft.model.decoder import Decoder, cache_shape
from foredraft.model.memory import available_bytes
from foredraft.model.partners import find_partner
from foredraft.model.source import ModelSource
from foredraft.model.weights import load_weights
from foredraft.ops.backend import Backend
from foredraft.ops.cpu import CpuBackend
from foredraft.ops.rows import PAGE_SIZE
from foredraft.text.tokenizer import Tokenizer

ModelName = str | os.PathLike[str]

_INT8_BYTES = 34 / 32  # a weight, with its share of a scale
_WORKING_BYTES = 300 << 20  # activations, logits and loading
_CACHE_SHARE = 0.5  # of the memory that the weights leave free

_log = logging.getLogger("foredraft")


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_batch: int
    max_context: int | None
    cache_tokens: int | None


@dataclass(frozen=True, kw_only=True)
class Loaded:
    engine: Engine
    tokenizer: Tokenizer
    max_context: int
    draft_name: str | None
    weight_bytes: int
    page_bytes: int


@dataclass(frozen=True)
class _Model:
    source: ModelSource
    backend: Backend
    int8: bool

    @property
    def weight_bytes(self) -> float:
        config = self.source.config
        return config.parameter_count * (_INT8_BYTES if self.int8 else config.dtype_bytes)

    def load(self, pages: int) -> Decoder:
        config, backend = self.source.config, self.backend
        try:
            return Decoder(config, load_weights(config, self.source.weights(), backend, int8=self.int8), backend, pages)
        except MemoryError:
            raise ForedraftError(
                f"Memory ran out while loading {self.source.name}; use quantize='int8' or lower cache_tokens."
            ) from None


def load(
    model: ModelName, draft: ModelName | None, method: Method, hardware: Hardware, limits: Limits, *, int8: bool
) -> Loaded:
    target = _Model(ModelSource(model), hardware.target, int8)
    tokenizer = Tokenizer(target.source.folder, target.source.name)
    target.source.config.context_limit(limits.max_context)
    partner = find_partner(target.source) if draft is None and method.takes("draft") else None
    if draft is None and partner is None and method.small_model == "always":
        raise ForedraftError(
            f"No drafter is known for {target.source.name}; name one with draft, or use the lookup or auto method."
        )

    def pair(name: ModelName) -> _Model:
        """A drafter's errors cost only speed, so it runs in 8 bits where it can."""
        drafter = _Model(ModelSource(name), hardware.drafter, isinstance(hardware.drafter, CpuBackend))
        tokenizer.check_drafter(Tokenizer(drafter.source.folder, drafter.source.name))
        _size_cache([target, drafter], limits)
        drafter.source.weights()
        return drafter

    _size_cache([target], limits)
    models = [target] if draft is None else [target, pair(draft)]
    if partner:
        try:
            models.append(pair(partner))
        except ForedraftError as error:
            if method.small_model == "always":
                raise
            _log.warning("Drafting by lookup alone, without %s: %s", partner, error)

    pages, max_context = _size_cache(models, limits)
    decoders = [each.load(pages) for each in models]
    return Loaded(
        engine=Engine(decoders[0], Scheduler(pages, limits.max_batch), assemble(method, hardware, *decoders)),
        tokenizer=tokenizer,
        max_context=max_context,
        draft_name=models[1].source.name if models[1:] else None,
        weight_bytes=sum(decoder.weights.nbytes for decoder in decoders),
        page_bytes=_page_bytes(models),
    )


def _page_bytes(models: list[_Model]) -> int:
    return sum(model.backend.page_bytes(cache_shape(model.source.config)) for model in models)


def _size_cache(models: list[_Model], limits: Limits) -> tuple[int, int]:
    """The number of pages, and the context that they allow. A page takes memory only once it is used."""
    target = models[0].source
    context = target.config.context_limit(limits.max_context)
    weights, free = sum(model.weight_bytes for model in models), available_bytes()
    page_bytes = _page_bytes(models)
    fitting = int((free - weights - _WORKING_BYTES) // page_bytes)
    if fitting < 2:
        remedy = "use a smaller model" if models[0].int8 else "use quantize='int8' or a smaller model"
        raise ForedraftError(
            f"{' with '.join(model.source.name for model in models)} needs {(weights + _WORKING_BYTES) / 1e9:.1f} GB "
            f"of memory and {free / 1e9:.1f} GB is free; {remedy}."
        )
    setting, asked = (
        ("cache_tokens", limits.cache_tokens) if limits.cache_tokens else ("max_context", limits.max_context)
    )
    if asked and pages_for(asked) > fitting:
        raise ForedraftError(f"Free memory holds a cache of {fitting * PAGE_SIZE} tokens; lower {setting} to that.")
    if limits.cache_tokens:
        pages = pages_for(limits.cache_tokens)
        if limits.max_context and limits.max_context > pages * PAGE_SIZE:
            raise ForedraftError("max_context is more than the cache holds; lower it, or raise cache_tokens.")
    else:
        # Room for a full batch, and as much again for drafts and for prefixes worth keeping.
        useful = 2 * limits.max_batch * pages_for(max(context, 256))
        pages = max(min(useful, int(fitting * _CACHE_SHARE)), pages_for(asked or 0))
    return pages, min(context, pages * PAGE_SIZE)
