"""The protocol that each kind of draft model implements, so that start-up need not know one kind from another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Protocol, Self

from foredraft.cache.kv import KVCache
from foredraft.cache.transient import TransientSize
from foredraft.drafters.base import Drafter
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.timing import TimedPass
from foredraft.drafters.small.runner import DraftModelRunner
from foredraft.errors import ForedraftError
from foredraft.models.decoder import Decoder
from foredraft.models.partners import Repays
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.models.weights import Weights
from foredraft.ops.cache_spec import CacheSpec
from foredraft.ops.protocol import Backend
from foredraft.params import Quantization
from foredraft.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Target:
    """The model that is to be drafted for, before its weights are downloaded."""

    source: ModelSource
    repays: Repays | None = None
    """Whether a small model would be fast enough to be its default drafter, where size alone does not decide that."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer, ollama = Tokenizer(self.source.vocabulary, self.source.name), self.source.files.ollama
        tokenizer.opening = ollama.opening() if ollama else ()
        return tokenizer


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a draft model needs from the machine and from the target."""

    weight_bytes: float
    """With any other memory that does not grow with the KV cache."""
    shared_bytes: int = 0
    """What its copies of the target's embedding and head take, which it makes only on another back end."""
    page_bytes: int = 0
    """The size of one page of its own KV cache, which has as many pages as the target's."""
    transient: CacheSpec = ()
    """Its layers that keep only recent tokens, which `page_bytes` leaves out. `LoadRequest.transient` sizes them."""
    aux_hidden_layers: Sequence[int] = ()
    """The target's layers whose hidden states `Drafter.observe` receives."""
    lookahead: int = 0
    """How many tokens beyond the end of a page that page of its KV cache depends on."""


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """Everything that a draft model is loaded with."""

    target: Target
    decoder: Decoder
    """The target, already loaded."""
    backend: Backend
    """The draft model's back end, which may not be the target's."""
    pages: int
    """The number of pages in the KV cache."""
    settings: DraftSettings
    transient: TransientSize | None = None

    @property
    def shared_weights(self) -> Weights | None:
        """The target's weights, if they are on the draft model's back end, so that it need not copy them."""
        return self.decoder.weights if self.backend is self.decoder.backend else None


@dataclass(frozen=True, kw_only=True)
class LoadedDrafter:
    drafter: Drafter
    """The kind's own drafter, built to the method's settings."""
    weight_bytes: int
    timed_pass: TimedPass
    """The pass that the drafter prices with `Budget.pass_price` and reports with `Budget.charge`."""
    runners: Sequence[object] = ()
    """The arguments for the constructor of a class that replaces `drafter`; see `Drafter.draft_kind`."""
    language_model: DraftModelRunner | None = None
    """Set if the model gives next-token distributions over the target's vocabulary, which SMC-SD samples from."""
    paged: Sequence[KVCache] = ()
    """Its caches that are made from the target's hidden states, under the target's page ids."""
    sources: Sequence[Path] = ()
    """The files on which those depend."""
    trained: bool = False
    """Whether it was trained for one target. If so, the engine warns when it is almost never right."""


class DraftSource(Protocol):
    """A draft model's checkpoint, before its weights are downloaded. Start-up calls the methods in this order.

    Each may raise a `ForedraftError` that says why the checkpoint cannot be used.
    """

    kind: ClassVar[str]
    """What error messages call this kind, such as "a block drafter"."""
    runs_apart: ClassVar[bool]
    """Whether it can run on other threads or another device than the target, and so overlap with it."""
    name: str

    @classmethod
    def open(cls, files: ModelFiles) -> Self | None:
        """The checkpoint in these files, or None if they hold another kind."""

    @classmethod
    def default_for(cls, target: Target) -> Self | None:
        """The checkpoint to use when the caller names none, if one is known for this target."""

    def check(self, target: Target, settings: DraftSettings) -> None:
        """Refuse a target or settings that it cannot serve. This must not need the weights of either model."""

    def needs(self, target: Target, backend: Backend, settings: DraftSettings) -> Needs: ...

    def fetch(self, target: Target, settings: DraftSettings) -> None:
        """Download the weights and check them. They are known to fit in memory by now."""

    def load(self, request: LoadRequest) -> LoadedDrafter: ...


def draft_quantization(backend: Backend) -> Quantization | None:
    """A draft model's rounding errors cost only speed, so it runs in 8 bits wherever the back end can.

    In 4 bits it would gain under 3% for a 4-bit target, and lose as much for an 8-bit one.
    """
    return "int8" if backend.quantizes else None


class UnavailableError(ForedraftError):
    """A target's default drafter has this `name`, and cannot be opened."""

    def __init__(self, role: str, name: str, cause: ForedraftError) -> None:
        super().__init__(f"The {role} drafter, {name}, cannot be opened: {cause}")
        self.name = name
