"""The memory plan: whether the models fit, and how many pages of KV cache to allocate beside them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from foredraft.cache.table import pages_for
from foredraft.cache.transient import PREFILL_PAGES, STATES_PER_SEQUENCE, TransientSize, pages_per_sequence
from foredraft.drafters.source import Needs
from foredraft.errors import ForedraftError
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.spec import ModelSpec
from foredraft.models.weights import estimate_bytes, load_weights
from foredraft.ops.cache_spec import is_transient, reach
from foredraft.ops.dtype import QUANTIZED
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import PAGE_SIZE
from foredraft.params import Quantization
from foredraft.runtime.devices import DeviceConfig, Hardware, choose_hardware, is_cuda
from foredraft.runtime.memory import available_bytes

_WORKING_BYTES = 300 << 20  # Set aside for activations, logits and loading.
_GPU_WORKING_BYTES = 2 << 30  # A GPU also runs larger passes, and holds CUDA graphs and cuBLAS's workspace.
_CACHE_SHARE = 0.5  # By default the KV cache takes at most this fraction of the memory that the weights leave free.
_TRANSIENT_SHARE = 0.25  # Sliding windows and recurrent states take at most this fraction first.
_DRAFT_PAGES, _CHECKPOINT_SEQUENCES = 4, 16  # Beside those, there is room for drafts and for checkpoints.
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
    transient: TransientSize | None
    """The size of the cache of the target's layers that read only recent tokens, if it has any."""


@dataclass(frozen=True)
class Planned:
    """A target model with the back end and the weight format in which it will be loaded."""

    source: ModelSource
    backend: Backend
    quantize: Quantization | None
    context: int | None = None
    """The longest context that it will run with, if that is below the model's own."""

    @cached_property
    def spec(self) -> ModelSpec:
        spec = self.source.config.within(self.source.config.context_limit(self.context))
        return spec if self.backend.quantizes else replace(spec, mxfp4_experts=False)

    @property
    def footprint(self) -> Footprint:
        """Its pages leave out the transient layers."""
        needs = Needs(
            weight_bytes=self.source.weight_bytes(self.backend, self.quantize, self.spec),
            page_bytes=self.backend.page_bytes(tuple(layer for layer in self.spec.cache if not is_transient(layer))),
        )
        return Footprint(self.source.name, self.backend, needs)

    def transient_size(self, sequences: int) -> TransientSize:
        """What the transient layers need for so many sequences and a chunk of a prompt."""
        pages = PREFILL_PAGES + sequences * (pages_per_sequence(reach(self.spec.cache)) + _DRAFT_PAGES)
        has_states = self.backend.state_bytes(self.spec.cache) > 0
        return TransientSize(pages, STATES_PER_SEQUENCE * sequences + 1 if has_states else 0)

    def transient_bytes(self, size: TransientSize) -> int:
        page_bytes = self.backend.page_bytes(tuple(filter(is_transient, self.spec.cache)))
        return size.pages * page_bytes + size.states * self.backend.state_bytes(self.spec.cache)

    def decoder(
        self, pages: int, aux_hidden_layers: Sequence[int] = (), transient: TransientSize | None = None
    ) -> Decoder:
        """Download and load the weights."""
        with reporting_memory_errors(self.source.name, self.backend):
            weights = load_weights(self.spec, self.source.weights(), self.backend, quantize=self.quantize)
            return Decoder(self.spec, weights, self.backend, pages, aux_hidden_layers, transient)


def plan_target(
    source: ModelSource, device_config: DeviceConfig, limits: Limits, *, quantize: Quantization | None
) -> tuple[Planned, Hardware]:
    """Choose devices that have room for the target."""

    def planned(hardware: Hardware) -> Planned:
        return Planned(source, hardware.target, quantize, limits.max_context)

    def check_room(hardware: Hardware) -> None:
        if (quantize or source.quantized) and not hardware.target.quantizes:
            raise ForedraftError(
                f"device={device_config.device!r} has no quantised layers; use device='auto', or a 16-bit model "
                "without quantize."
            )
        plan_memory(planned(hardware), limits)

    source.config.context_limit(limits.max_context)  # If this raises, trying another device would not help.
    stored = source.quantized and {dtype: name for name, dtype in QUANTIZED.items()}.get(source.quantized.dtype)
    if stored and quantize not in (None, stored):
        raise ForedraftError(f"{source.name} is in {stored} already; drop quantize, or give the 16-bit model.")
    hardware = choose_hardware(device_config, check_room=check_room)
    return planned(hardware), hardware


def plan_memory(target: Planned, limits: Limits, drafter: Footprint | None = None) -> MemoryPlan:
    """Size the KV cache, or raise an error that says what does not fit. The fuller device sets the limit."""
    models = [target.footprint, *([drafter] if drafter else [])]
    devices = dict.fromkeys(model.backend.device for model in models)
    groups = [[model for model in models if model.backend.device == device] for device in devices]
    least = target.transient_bytes(_at_most(target.transient_size(1), limits))
    spare = [_spare_bytes(group, target, 0 if index else least) for index, group in enumerate(groups)]
    transient = _plan_transient(target, limits, spare[0]) if least else None
    spare[0] -= target.transient_bytes(transient) if transient else 0
    fitting = min(int(room // max(1, _page_bytes(group))) for room, group in zip(spare, groups, strict=True))

    context = target.spec.context_limit(limits.max_context or target.context)
    asked = limits.cache_tokens or limits.max_context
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
    return MemoryPlan(pages, _page_bytes(models), min(context, pages * PAGE_SIZE), transient)


def _page_bytes(models: Sequence[Footprint]) -> int:
    return sum(model.needs.page_bytes for model in models)


def _plan_transient(target: Planned, limits: Limits, spare: float) -> TransientSize:
    """With room for fewer sequences than `max_batch`, the scheduler runs fewer long ones at once."""
    counts = range(limits.max_batch + _CHECKPOINT_SEQUENCES, 0, -1)
    sizes = [_at_most(target.transient_size(sequences), limits) for sequences in counts]
    return next((size for size in sizes if target.transient_bytes(size) <= _TRANSIENT_SHARE * spare), sizes[-1])


def _at_most(size: TransientSize, limits: Limits) -> TransientSize:
    return size._replace(pages=min(size.pages, pages_for(limits.cache_tokens))) if limits.cache_tokens else size


def _spare_bytes(models: Sequence[Footprint], target: Planned, least: int) -> float:
    """The memory beside the weights of these models, which are all on one device. It must hold `least` and 2 pages."""
    device, on_gpu = models[0].backend.device, is_cuda(models[0].backend)
    fixed = sum(model.needs.weight_bytes for model in models) + (_GPU_WORKING_BYTES if on_gpu else _WORKING_BYTES)
    free, needed = _free_bytes(models[0].backend), fixed + least
    if free - needed < 2 * _page_bytes(models):
        room = free - needed + target.footprint.needs.weight_bytes
        remedy = "device='cpu' or a smaller model" if on_gpu else _what_fits(target, room)
        raise ForedraftError(
            f"{' with '.join(model.name for model in models)} needs {needed / 1e9:.1f} GB of memory"
            f"{f' on {device}' * on_gpu} and {free / 1e9:.1f} GB is free; use {remedy}."
        )
    return free - fixed


def _what_fits(target: Planned, room: float) -> str:
    """Name the most exact form of the model whose weights and a small cache fit in `room` bytes, or else a size."""
    source = target.source
    room -= pages_for(_LEAST_USEFUL_CONTEXT) * target.footprint.needs.page_bytes
    for quantize, file in _GGUF_NAMES.items():
        if (size := estimate_bytes(source.parameter_count, source.config, quantize)) <= room:
            return f"its {file} file" if source.quantized else f"quantize={quantize!r} (--quantize {quantize})"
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
