"""From names and settings to a running engine. Whatever can be refused is refused before weights download."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from foredraft.cache.pages import pages_for
from foredraft.drafters.dflash.source import BlockSource
from foredraft.drafters.dflash.weights import load_block_model
from foredraft.drafters.flexdraft.source import FlexSource
from foredraft.drafters.flexdraft.weights import load_flex_model
from foredraft.drafters.kinds import Source, parameter_count
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.step import Engine
from foredraft.errors import ForedraftError
from foredraft.methods import Method
from foredraft.models.config import ModelConfig
from foredraft.models.decoder import Decoder, cache_shape
from foredraft.models.source import ModelSource
from foredraft.models.weights import estimate_bytes, load_weights
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import PAGE_SIZE
from foredraft.params import Quantization
from foredraft.runtime.assembly import DraftModel, assemble
from foredraft.runtime.devices import DeviceConfig, Hardware, choose_hardware
from foredraft.runtime.memory import available_bytes, gpu_bytes
from foredraft.runtime.pairing import ModelName, choose_drafters
from foredraft.text.tokenizer import Tokenizer

_WORKING_BYTES = 300 << 20  # activations, logits and loading
_GPU_WORKING_BYTES = 2 << 30  # the same for larger passes, with graphs and cuBLAS
_CACHE_SHARE = 0.5  # of the memory that the weights leave free
_NARROWER = {None: "quantize='int8', 'int4' or ", "int8": "quantize='int4' or ", "int4": ""}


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
    on_gpu: bool


@dataclass(frozen=True)
class Planned:
    """A model that is to be loaded."""

    source: Source
    backend: Backend
    quantize: Quantization | None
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
        stored = self.source.quantization if isinstance(self.source, ModelSource) and self.backend.quantizes else None
        return estimate_bytes(parameter_count(self.source, self.config), self.config, stored or self.quantize)

    @property
    def page_bytes(self) -> int:
        return 0 if isinstance(self.source, FlexSource) else self.backend.page_bytes(cache_shape(self.config))

    def decoder(self, pages: int, aux_hidden_layers: Sequence[int] = ()) -> Decoder:
        assert isinstance(self.source, ModelSource)
        with self.loading():
            weights = load_weights(self.config, self.source.weights(), self.backend, quantize=self.quantize)
            return Decoder(self.config, weights, self.backend, pages, aux_hidden_layers)

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise ForedraftError(
                f"Memory ran out while loading {self.source.name}; use quantize='int4' or lower cache_tokens."
            ) from None
        except torch.cuda.OutOfMemoryError:
            raise ForedraftError(
                f"{self.backend.device} ran out of memory while loading {self.source.name}; lower cache_tokens, free "
                "the GPU or use device='cpu'."
            ) from None


def load(
    model: ModelName,
    draft: ModelName | None,
    method: Method,
    device_config: DeviceConfig,
    limits: Limits,
    *,
    quantize: Quantization | None,
) -> Loaded:
    source = ModelSource(model)
    tokenizer = Tokenizer(source.vocabulary, source.name)
    target, hardware = plan_target(source, device_config, limits, quantize=quantize)

    def plan(sources: Sequence[Source]) -> list[Planned]:
        """A drafter's errors cost only speed, so it runs in 8 bits where it can."""
        apart = method.overlap == "always" or hardware.draft_threads or hardware.drafter is not hardware.target
        if apart and sources and isinstance(sources[0], FlexSource):
            raise ForedraftError(
                f"{sources[0].name} drafts in the target's own layers; drop overlap, draft_threads and draft_device."
            )
        narrow: Quantization | None = "int8" if hardware.drafter.quantizes else None
        return [target, *(Planned(each, hardware.drafter, narrow, source.config) for each in sources)]

    drafters = choose_drafters(source, tokenizer, draft, method, lambda sources: size_cache(plan(sources), limits))
    models = plan(drafters)
    pages, max_context = size_cache(models, limits)
    blocks = [each for each in drafters if isinstance(each, BlockSource)]
    decoder = target.decoder(pages, blocks[0].config.aux_hidden_layers if blocks else ())
    embedding = decoder.weights.embedding if hardware.drafter is hardware.target else None

    def load_drafter(planned: Planned) -> DraftModel:
        with planned.loading():
            if isinstance(planned.source, BlockSource):
                return load_block_model(
                    planned.source, source, embedding, planned.backend, pages, quantize=planned.quantize
                )
            if isinstance(planned.source, FlexSource):
                return load_flex_model(planned.source, source, decoder, quantize=planned.quantize)
        return planned.decoder(pages)

    loaded = list(map(load_drafter, models[1:]))
    with target.loading():  # the models are timed, in caches of their own
        speculation = assemble(method, hardware, decoder, loaded)
    return Loaded(
        engine=Engine(decoder, Scheduler(pages, limits.max_batch), speculation),
        tokenizer=tokenizer,
        max_context=max_context,
        draft_name=drafters[0].name if drafters else None,
        weight_bytes=sum(each.nbytes for each in (decoder, *loaded)),
        page_bytes=sum(each.page_bytes for each in models),
        on_gpu=any(each.backend.device.type == "cuda" for each in models),
    )


def plan_target(
    source: ModelSource, device_config: DeviceConfig, limits: Limits, *, quantize: Quantization | None
) -> tuple[Planned, Hardware]:
    def check_room(hardware: Hardware) -> None:
        size_cache([Planned(source, hardware.target, quantize)], limits)

    source.config.context_limit(limits.max_context)  # an error in this is no reason to try another device
    if source.quantization and quantize not in (None, source.quantization):
        raise ForedraftError(
            f"{source.name} is in {source.quantization} already; drop quantize, or give the 16-bit model."
        )
    hardware = choose_hardware(device_config, quantized=bool(quantize or source.quantization), check_room=check_room)
    return Planned(source, hardware.target, quantize), hardware


def end_tokens(config: ModelConfig, tokenizer: Tokenizer) -> set[int]:
    """Many chat fine-tunes name their end of turn only in the tokenizer."""
    eos = tokenizer.eos_token_id
    return {*config.eos_token_ids, *([eos] if eos is not None and eos < config.vocab_size else [])}


def size_cache(models: list[Planned], limits: Limits) -> tuple[int, int]:
    """The number of pages, and the context that they allow. On the CPU, a page takes memory once it is used."""
    context = models[0].config.context_limit(limits.max_context)
    devices = dict.fromkeys(model.backend.device for model in models)
    fitting = min(_fitting([each for each in models if each.backend.device == device], device) for device in devices)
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


def _fitting(models: Sequence[Planned], device: torch.device) -> int:
    """How many pages there is room for beside these models, which are on one device."""
    on_gpu = device.type == "cuda"
    needed = sum(model.weight_bytes for model in models) + (_GPU_WORKING_BYTES if on_gpu else _WORKING_BYTES)
    free = gpu_bytes(device) if on_gpu else available_bytes()
    if (fitting := int((free - needed) // sum(model.page_bytes for model in models))) < 2:
        remedy = "device='cpu' or " if on_gpu else _NARROWER[models[0].quantize]
        raise ForedraftError(
            f"{' with '.join(model.source.name for model in models)} needs {needed / 1e9:.1f} GB of memory"
            f"{f' on {device}' * on_gpu} and {free / 1e9:.1f} GB is free; use {remedy}a smaller model."
        )
    return fitting
