"""Loaders for a drafter that may borrow its target's embedding and head.

A kind writes its loading code once, over `DrafterLoader`. `DrafterReader` runs that code on the checkpoints, and
`DrafterSizes` runs it dry for the memory plan.
"""

from abc import ABC, abstractmethod

from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.loading.draft_vocab import DraftVocab
from foredraft.models.loaders import CheckpointLoader, TypedLoader
from foredraft.models.sizes import SizeRecorder
from foredraft.models.source import ModelSource
from foredraft.models.spec import ModelSpec
from foredraft.models.weights import Weights, head_name
from foredraft.ops.protocol import Backend, Matrix
from foredraft.params import Quantization


class DrafterLoader(ABC):
    def __init__(self, own: TypedLoader, stored: Checkpoint | list[str], target: ModelSource) -> None:
        self.own = own
        """Loads the tensors of the drafter's checkpoint."""
        self.target = target
        self._stored = stored

    def stores(self, matrix: str) -> bool:
        """Whether the drafter's checkpoint has this matrix."""
        return f"{matrix}.weight" in self._stored

    def borrow_embedding(self, *, exact: bool = False) -> Matrix:
        """The target's own embedding, or a copy if the drafter is on another back end."""
        spec = self.target.config
        return self._shared().matrix({spec.names.embedding: spec.vocab_size}, spec.hidden_size, exact=exact)

    def borrow_head(self) -> Matrix:
        """The target's own head, or a copy if the drafter is on another back end."""
        return self._load_head(self._shared(), None)

    def copy_head(self, tokens: DraftVocab | None) -> Matrix:
        """A copy of the target's head in the drafter's precision. With `tokens`, it has only their rows."""
        return self._load_head(self._copies(), tokens)

    def _load_head(self, loader: TypedLoader, tokens: DraftVocab | None) -> Matrix:
        name, spec = self._head_name(), self.target.config
        if tokens is None:
            return loader.matrix({name: spec.vocab_size}, spec.hidden_size)
        return loader.some_rows(name, [spec.vocab_size, spec.hidden_size], tokens)

    @abstractmethod
    def _copies(self) -> TypedLoader:
        """Loads those of the target's tensors that the drafter always copies."""

    @abstractmethod
    def _shared(self) -> TypedLoader:
        """Loads those of the target's tensors that the drafter copies only on another back end."""

    @abstractmethod
    def _head_name(self) -> str: ...


class DrafterReader(DrafterLoader):
    """Reads the weights. `shared` is the target's weights, if they are already on this back end."""

    def __init__(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint,
        target: ModelSource,
        backend: Backend,
        *,
        quantize: Quantization | None,
        shared: Weights | None,
    ) -> None:
        super().__init__(CheckpointLoader(spec, checkpoint, backend, quantize=quantize), checkpoint, target)
        self._backend, self._quantize, self._weights = backend, quantize, shared

    def borrow_embedding(self, *, exact: bool = False) -> Matrix:
        return self._weights.embedding if self._weights else super().borrow_embedding(exact=exact)

    def borrow_head(self) -> Matrix:
        return self._weights.head if self._weights else super().borrow_head()

    def _copies(self) -> TypedLoader:
        return CheckpointLoader(self.target.config, self.target.weights(), self._backend, quantize=self._quantize)

    def _shared(self) -> TypedLoader:
        return self._copies()

    def _head_name(self) -> str:
        return head_name(self.target.config, self.target.weights())


class DrafterSizes(DrafterLoader):
    """Reads no weights, and adds up the sizes of those that it is asked for.

    `checkpoint` is None until the weights are downloaded. It is then `assumed` to store these optional matrices.
    """

    def __init__(
        self,
        spec: ModelSpec,
        checkpoint: Checkpoint | None,
        target: ModelSource,
        backend: Backend,
        *,
        quantize: Quantization | None,
        assumed: tuple[str, ...] = (),
    ) -> None:
        self._own = SizeRecorder(spec, checkpoint, backend, quantize=quantize)
        self._copied = SizeRecorder(target.config, target.header, backend, quantize=quantize)
        self._borrowed = SizeRecorder(target.config, target.header, backend, quantize=quantize)
        super().__init__(self._own, checkpoint or [f"{name}.weight" for name in assumed], target)

    @property
    def weight_bytes(self) -> int:
        """What the drafter takes on its target's back end."""
        return self._own.nbytes + self._copied.nbytes

    @property
    def shared_bytes(self) -> int:
        """What it takes in addition on another back end."""
        return self._borrowed.nbytes

    def _copies(self) -> TypedLoader:
        return self._copied

    def _shared(self) -> TypedLoader:
        return self._borrowed

    def _head_name(self) -> str:
        return self.target.expected_head
