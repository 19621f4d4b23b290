"""The memory that the models will take on each device, and the memory that is free there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from foredraft.cache.table import pages_for
from foredraft.cache.transient import STATES_PER_SEQUENCE, TransientSize, pages_per_sequence
from foredraft.drafters.loading.protocol import Needs
from foredraft.errors import ForedraftError
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.spec import ModelSpec
from foredraft.models.weights import load_weights
from foredraft.ops.cache_spec import is_transient, reach, state_shapes
from foredraft.ops.protocol import Backend
from foredraft.params import Quantization
from foredraft.runtime.devices import is_cuda
from foredraft.runtime.memory import available_bytes

WORKING_BYTES = 300 << 20  # Set aside for activations, logits and loading.
GPU_WORKING_BYTES = 2 << 30  # A GPU also runs larger passes, and holds CUDA graphs and the caches that time a model.
LEAST_USEFUL_CONTEXT = 512
LEAST_PREFILL_ROWS = 256  # Where memory is short, the transient layers have room for a chunk of only so many tokens.
_DRAFT_PAGES = 4  # Each sequence has so many transient pages for its draft.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The arguments of `LLM` that size the KV cache."""

    max_batch: int | None
    max_context: int | None
    cache_tokens: int | None
    promised_bytes: int | None = None
    """As in `Surroundings`."""

    @property
    def asked_tokens(self) -> int:
        """The tokens that the cache must hold, or 0 if that is left to the plan."""
        return self.cache_tokens or self.max_context or 0


@dataclass(frozen=True)
class Footprint:
    """The memory that one model will take, and where."""

    name: str
    backend: Backend
    needs_on: Callable[[Backend], Needs]
    runs_apart: bool = False
    """Whether it is a drafter that could be on another device than its target."""

    @cached_property
    def needs(self) -> Needs:
        return self.needs_on(self.backend)

    def transient_bytes(self, size: TransientSize) -> int:
        layers = self.needs.transient
        return size.pages * self.backend.page_bytes(layers) + size.states * self.backend.state_bytes(layers)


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
        return self.source.config.within(self.source.config.context_limit(self.context))

    @cached_property
    def footprint(self) -> Footprint:
        def needs_on(backend: Backend) -> Needs:
            return Needs(
                weight_bytes=self.source.weight_bytes(backend, self.quantize, self.spec),
                page_bytes=backend.page_bytes(tuple(layer for layer in self.spec.cache if not is_transient(layer))),
                transient=tuple(filter(is_transient, self.spec.cache)),
            )

        return Footprint(self.source.name, self.backend, needs_on)

    def decoder(
        self, pages: int, aux_hidden_layers: Sequence[int] = (), transient: TransientSize | None = None
    ) -> Decoder:
        """Download and load the weights."""
        with reporting_memory_errors(self.source.name, self.backend):
            weights = load_weights(self.spec, self.source.weights(), self.backend, quantize=self.quantize)
            return Decoder(self.spec, weights, self.backend, pages, aux_hidden_layers, transient)


@dataclass(frozen=True)
class Account:
    """The memory of one device, with the models that are on it."""

    models: Sequence[Footprint]
    free_bytes: int
    transient: TransientSize | None = None

    @property
    def transient_bytes(self) -> int:
        return sum(model.transient_bytes(self.transient) for model in self.models) if self.transient else 0

    @property
    def page_bytes(self) -> int:
        return sum(model.needs.page_bytes for model in self.models)

    def needed_bytes(self, pages: int) -> float:
        working = GPU_WORKING_BYTES if is_cuda(self.models[0].backend) else WORKING_BYTES
        weights = sum(model.needs.weight_bytes for model in self.models)
        weights += self.models[0].needs.shared_bytes  # A drafter comes first only on a device without its target.
        return working + weights + self.transient_bytes + pages * self.page_bytes

    def spare_bytes(self, pages: int) -> float:
        """What is left beside a KV cache of so many pages. It is negative if that does not fit."""
        return self.free_bytes - self.needed_bytes(pages)

    @property
    def pages(self) -> int:
        """The most pages that fit."""
        return max(0, int(self.spare_bytes(0) // max(1, self.page_bytes)))


@dataclass(frozen=True)
class Workload:
    """Everything that takes memory."""

    target: Planned
    limits: Limits
    drafter: Footprint | None = None

    @cached_property
    def accounts(self) -> list[Account]:
        """One for each device. The target's is first."""
        models = [self.target.footprint, *([self.drafter] if self.drafter else [])]
        devices = dict.fromkeys(model.backend.device for model in models)
        groups = [[model for model in models if model.backend.device == device] for device in devices]
        return [Account(own, self._free_bytes(own[0].backend), self.transient_size(1)) for own in groups]

    def _free_bytes(self, backend: Backend) -> int:
        return free_bytes(backend) - (0 if is_cuda(backend) else self.limits.promised_bytes or 0)

    def transient_size(
        self, sequences: int, prefill_rows: int = LEAST_PREFILL_ROWS, checkpoints: int = 0
    ) -> TransientSize | None:
        """What each model's transient layers need for so many sequences and checkpoints, and a chunk of a prompt."""
        drafters = self.drafter.needs.transient if self.drafter else ()
        if not (layers := self.target.footprint.needs.transient + drafters):
            return None
        pages = pages_for(prefill_rows) + sequences * (pages_per_sequence(reach(layers)) + _DRAFT_PAGES)
        pages += checkpoints * pages_for(reach(layers))
        if self.limits.cache_tokens and not drafters:  # A drafter's sequences do not share all that the target's do.
            pages = min(pages, pages_for(self.limits.cache_tokens))
        states = STATES_PER_SEQUENCE * sequences + 1 + checkpoints
        return TransientSize(pages, states if state_shapes(layers) else 0, prefill_rows)

    @property
    def context(self) -> int:
        """The longest context, if memory allows."""
        return self.target.spec.context_limit(self.limits.max_context or self.target.context)

    @property
    def useful_pages(self) -> int:
        """The pages that were asked for, or else those of a short conversation."""
        return pages_for(self.limits.asked_tokens or min(self.context, LEAST_USEFUL_CONTEXT))

    @property
    def least_pages(self) -> int:
        """A CPU starts even with a tiny cache, unless more was asked for."""
        return self.useful_pages if self.target.backend.accelerated or self.limits.asked_tokens else 2

    @property
    def pages(self) -> int:
        """The most pages that fit. The fuller device sets the limit."""
        return min(account.pages for account in self.accounts)


def free_bytes(backend: Backend) -> int:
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
