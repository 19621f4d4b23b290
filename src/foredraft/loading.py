"""From names and settings to a running engine. Whatever can be refused is refused before weights download."""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.assembly import DraftModel, Hardware, assemble
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.step import Engine
from foredraft.errors import ForedraftError
from foredraft.methods import Method
from foredraft.model.block_source import BlockSource
from foredraft.model.block_weights import load_block_model
from foredraft.model.cache import pages_for
from foredraft.model.config import ModelConfig
from foredraft.model.decoder import Decoder, cache_shape
from foredraft.model.drafter_files import Source, parameter_count
from foredraft.model.flex_source import FlexSource
from foredraft.model.flex_weights import load_flex_model
from foredraft.model.memory import available_bytes
from foredraft.model.source import ModelSource
from foredraft.model.weights import load_weights
from foredraft.ops.backend import Backend
from foredraft.ops.cpu import CpuBackend
from foredraft.ops.rows import PAGE_SIZE
from foredraft.pairing import ModelName, choose_drafters
from foredraft.text.tokenizer import Tokenizer

_INT8_BYTES = 34 / 32  # a weight, with its share of a scale
_WORKING_BYTES = 300 << 20  # activations, logits and loading
_CACHE_SHARE = 0.5  # of the memory that the weights leave free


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
class Planned:
    """A model that is to be loaded."""

    source: Source
    backend: Backend
    int8: bool
    host: ModelConfig | None = None
    """The target's, for a drafter that runs in its layers."""

    @property
    def config(self) -> ModelConfig:
        if isinstance(self.source, FlexSource):
            assert self.host
            return self.host
        return self.source.config.decoder if isinstance(self.source, BlockSource) else self.source.config

    @property
    def weight_bytes(self) -> float:
        return parameter_count(self.source, self.config) * (_INT8_BYTES if self.int8 else self.config.dtype_bytes)

    @property
    def page_bytes(self) -> int:
        return 0 if isinstance(self.source, FlexSource) else self.backend.page_bytes(cache_shape(self.config))

    def decoder(self, pages: int, taps: Sequence[int] = ()) -> Decoder:
        assert isinstance(self.source, ModelSource)
        try:
            weights = load_weights(self.config, self.source.weights(), self.backend, int8=self.int8)
            return Decoder(self.config, weights, self.backend, pages, taps)
        except MemoryError:
            raise ForedraftError(
                f"Memory ran out while loading {self.source.name}; use quantize='int8' or lower cache_tokens."
            ) from None


def load(
    model: ModelName, draft: ModelName | None, method: Method, hardware: Hardware, limits: Limits, *, int8: bool
) -> Loaded:
    source = ModelSource(model)
    tokenizer = Tokenizer(source.folder, source.name)
    target = Planned(source, hardware.target, int8)
    size_cache([target], limits)

    def plan(sources: Sequence[Source]) -> list[Planned]:
        """A drafter's errors cost only speed, so it runs in 8 bits where it can."""
        apart = method.overlap == "always" or hardware.draft_threads or hardware.drafter is not hardware.target
        if apart and sources and isinstance(sources[0], FlexSource):
            raise ForedraftError(
                f"{sources[0].name} drafts in the target's own layers; drop overlap, draft_threads and draft_device."
            )
        narrow = isinstance(hardware.drafter, CpuBackend)
        return [target, *(Planned(each, hardware.drafter, narrow, source.config) for each in sources)]

    drafters = choose_drafters(source, tokenizer, draft, method, lambda sources: size_cache(plan(sources), limits))
    models = plan(drafters)
    pages, max_context = size_cache(models, limits)
    blocks = [each for each in drafters if isinstance(each, BlockSource)]
    decoder = target.decoder(pages, blocks[0].config.taps if blocks else ())
    embedding = decoder.weights.embedding if hardware.drafter is hardware.target else None

    def load_drafter(planned: Planned) -> DraftModel:
        if isinstance(planned.source, BlockSource):
            return load_block_model(planned.source, source, embedding, planned.backend, pages, int8=planned.int8)
        if isinstance(planned.source, FlexSource):
            return load_flex_model(planned.source, source, decoder, int8=planned.int8)
        return planned.decoder(pages)

    loaded = list(map(load_drafter, models[1:]))
    return Loaded(
        engine=Engine(decoder, Scheduler(pages, limits.max_batch), assemble(method, hardware, decoder, loaded)),
        tokenizer=tokenizer,
        max_context=max_context,
        draft_name=drafters[0].name if drafters else None,
        weight_bytes=sum(each.nbytes for each in (decoder, *loaded)),
        page_bytes=sum(each.page_bytes for each in models),
    )


def end_tokens(config: ModelConfig, tokenizer: Tokenizer) -> set[int]:
    """Many chat fine-tunes name their end of turn only in the tokenizer."""
    eos = tokenizer.eos_token_id
    return {*config.eos_token_ids, *([eos] if eos is not None and eos < config.vocab_size else [])}


def size_cache(models: list[Planned], limits: Limits) -> tuple[int, int]:
    """The number of pages, and the context that they allow. A page takes memory only once it is used."""
    context = models[0].config.context_limit(limits.max_context)
    weights, free = sum(model.weight_bytes for model in models), available_bytes()
    page_bytes = sum(model.page_bytes for model in models)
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
