"""The memory plan: whether the models fit, and how many pages of KV cache to allocate beside them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from foredraft.cache.pages import pages_for
from foredraft.drafters.source import Needs
from foredraft.errors import ForedraftError
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import estimate_bytes, load_weights
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import PAGE_SIZE
from foredraft.params import Quantization
from foredraft.runtime.devices import DeviceConfig, Hardware, choose_hardware, is_cuda
from foredraft.runtime.memory import available_bytes

_WORKING_BYTES = 300 << 20  # Set aside for activations, logits and loading.
_GPU_WORKING_BYTES = 2 << 30  # A GPU also runs larger passes, and holds CUDA graphs and cuBLAS's workspace.
_CACHE_SHARE = 0.5  # By default the KV cache takes at most this fraction of the memory that the weights leave free.
_LEAST_USEFUL_CONTEXT = 512
_GGUF_NAMES: dict[Quantization, str] = {"int8": "Q8_0", "int4": "Q4_0"}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The arguments of `LLM` that size the KV cache."""

    max_batch: int
    max_context: int | None
    cache_tokens: int | None


@dataclass(frozen=True)
class Footprint:
    """The memory that one model will take, and where."""

    name: str
    backend: Backend
    needs: Needs


@dataclass(frozen=True)
class MemoryPlan:
    pages: int
    """The size of the KV cache. On a CPU, a page takes memory only once it has been used."""
    page_bytes: int
    """The size of one page, summed over the models."""
    max_context: int


@dataclass(frozen=True)
class Planned:
    """A target model with the back end and the weight format in which it will be loaded."""

    source: ModelSource
    backend: Backend
    quantize: Quantization | None

    @property
    def footprint(self) -> Footprint:
        source, stored = self.source, self.source.quantization if self.backend.quantizes else None
        needs = Needs(
            weight_bytes=estimate_bytes(source.parameter_count, source.config, stored or self.quantize),
            page_bytes=self.backend.page_bytes(source.config.cache),
        )
        return Footprint(source.name, self.backend, needs)

    def decoder(self, pages: int, aux_hidden_layers: Sequence[int] = ()) -> Decoder:
        """Download and load the weights."""
        with reporting_memory_errors(self.source.name, self.backend):
            weights = load_weights(self.source.config, self.source.weights(), self.backend, quantize=self.quantize)
            return Decoder(self.source.config, weights, self.backend, pages, aux_hidden_layers)


def plan_target(
    source: ModelSource, device_config: DeviceConfig, limits: Limits, *, quantize: Quantization | None
) -> tuple[Planned, Hardware]:
    """Choose devices that have room for the target."""

    def check_room(hardware: Hardware) -> None:
        plan_memory(Planned(source, hardware.target, quantize), limits)

    source.config.context_limit(limits.max_context)  # If this raises, trying another device would not help.
    if source.quantization and quantize not in (None, source.quantization):
        raise ForedraftError(
            f"{source.name} is in {source.quantization} already; drop quantize, or give the 16-bit model."
        )
    hardware = choose_hardware(device_config, quantized=bool(quantize or source.quantization), check_room=check_room)
    return Planned(source, hardware.target, quantize), hardware


def plan_memory(target: Planned, limits: Limits, drafter: Footprint | None = None) -> MemoryPlan:
    """Size the KV cache, or raise an error that says what does not fit. The fuller device sets the limit."""
    models = [target.footprint, *([drafter] if drafter else [])]
    devices = dict.fromkeys(model.backend.device for model in models)
    groups = ([model for model in models if model.backend.device == device] for device in devices)
    fitting = min(_fitting_pages(group, target) for group in groups)

    context, asked = target.source.config.context_limit(limits.max_context), limits.cache_tokens or limits.max_context
    if asked and pages_for(asked) > fitting:
        setting = "cache_tokens" if limits.cache_tokens else "max_context"
        raise ForedraftError(f"Free memory holds a cache of {fitting * PAGE_SIZE} tokens; lower {setting} to that.")
    if limits.cache_tokens:
        pages = pages_for(limits.cache_tokens)
        if limits.max_context and limits.max_context > pages * PAGE_SIZE:
            raise ForedraftError("max_context is more than the cache holds; lower it, or raise cache_tokens.")
    else:
        # A full batch needs half of this. The rest is for drafts and for the prefix cache.
        useful = 2 * limits.max_batch * pages_for(max(context, 256))
        pages = max(min(useful, int(fitting * _CACHE_SHARE)), pages_for(asked or 0))
    return MemoryPlan(pages, sum(model.needs.page_bytes for model in models), min(context, pages * PAGE_SIZE))


def _fitting_pages(models: Sequence[Footprint], target: Planned) -> int:
    """How many pages fit beside the weights of these models, which are all on one device."""
    device, on_gpu = models[0].backend.device, is_cuda(models[0].backend)
    needed = sum(model.needs.weight_bytes for model in models) + (_GPU_WORKING_BYTES if on_gpu else _WORKING_BYTES)
    free = _free_bytes(models[0].backend)
    if (fitting := int((free - needed) // max(1, sum(model.needs.page_bytes for model in models)))) < 2:
        room = free - needed + target.footprint.needs.weight_bytes
        remedy = "device='cpu' or a smaller model" if on_gpu else _what_fits(target, room)
        raise ForedraftError(
            f"{' with '.join(model.name for model in models)} needs {needed / 1e9:.1f} GB of memory"
            f"{f' on {device}' * on_gpu} and {free / 1e9:.1f} GB is free; use {remedy}."
        )
    return fitting


def _what_fits(target: Planned, room: float) -> str:
    """Name the most exact form of the model whose weights and a small cache fit in `room` bytes, or else a size."""
    source = target.source
    room -= pages_for(_LEAST_USEFUL_CONTEXT) * target.backend.page_bytes(source.config.cache)
    for quantize, file in _GGUF_NAMES.items():
        if (size := estimate_bytes(source.parameter_count, source.config, quantize)) <= room:
            return f"its {file} file" if source.quantization else f"quantize={quantize!r} (--quantize {quantize})"
    billions = source.parameter_count * max(0, room) / size / 1e9
    return f"a model of at most {billions:.1f} billion parameters, in 4 bits"


def _free_bytes(backend: Backend) -> int:
    if not is_cuda(backend):
        return available_bytes()
    from foredraft.runtime import torch_devices

    return torch_devices.free_bytes(backend.device)


@contextmanager
def reporting_memory_errors(name: str, backend: Backend) -> Iterator[None]:
    """Turn running out of memory while the model `name` loads into an error with a remedy."""
    try:
        yield
    except MemoryError:
        raise ForedraftError(
            f"Memory ran out while loading {name}; lower cache_tokens, or use a smaller model."
        ) from None
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # Naming PyTorch's class would import it on the CPU too.
            raise
        raise ForedraftError(
            f"{backend.device} ran out of memory while loading {name}; lower cache_tokens, free the GPU or use "
            "device='cpu'."
        ) from None
