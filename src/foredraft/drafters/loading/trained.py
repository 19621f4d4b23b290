"""Opens and checks the checkpoint of a drafter that was trained for one particular target, in safetensors or GGUF."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ClassVar, Generic, Self, TypeVar

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.loading.protocol import Target
from foredraft.errors import ForedraftError
from foredraft.models.loaders import ShapeRecorder, WeightLoader
from foredraft.models.source import ModelFiles, ModelSource, prefixed
from foredraft.models.spec import ModelSpec

if TYPE_CHECKING:
    from foredraft.checkpoints.gguf.file import GgufFile

Shapes = dict[str, list[int]]
"""The shape of each tensor, by its name."""

_Config = TypeVar("_Config", covariant=True)


class TrainedSource(ABC, Generic[_Config]):
    """A trained drafter whose config has been read and found to be supported. Its weights are downloaded later.

    The gguf library is slow to import, so a subclass imports its GGUF reader inside `_read_gguf`.
    """

    gguf_architecture: ClassVar[str | None] = None
    """The `general.architecture` of its GGUF files, if llama.cpp has a format for this kind."""
    _misfit_remedy: ClassVar[str] = "use the model that it was made for"

    def __init__(self, files: ModelFiles, gguf: "GgufFile | None" = None) -> None:
        self.name = files.name
        self.files = files
        self._gguf: Checkpoint | None
        with prefixed(self.name):
            self.config, self._gguf = self._read_gguf(gguf) if gguf else (self._parse(files.json), None)

    @classmethod
    def open(cls, files: ModelFiles) -> Self | None:
        """The drafter in these files, or None if they hold another kind of model."""
        if not files.gguf:
            return cls(files) if cls._recognises(files.json) else None
        if not cls.gguf_architecture:
            return None
        from foredraft.checkpoints.gguf.file import read_gguf

        file = read_gguf(files.gguf)
        return cls(files, file) if file.metadata.get("general.architecture") == cls.gguf_architecture else None

    @classmethod
    def default_for(cls, target: Target) -> Self | None:
        """None is bundled. Each family lists the drafters that were published for its checkpoints."""
        return None

    @staticmethod
    @abstractmethod
    def _recognises(config: Json) -> bool:
        """Whether this config.json describes a drafter of this kind."""

    @abstractmethod
    def _parse(self, config: Json) -> _Config: ...

    def _read_gguf(self, file: "GgufFile") -> tuple[_Config, Checkpoint]:
        """The settings and the tensors in a GGUF file. A kind that has a `gguf_architecture` overrides this."""
        raise NotImplementedError

    def _open_safetensors(self) -> Checkpoint:
        return Checkpoint(self.name, self.files.weight_paths())

    def _open_weights(self) -> Checkpoint:
        """Download and open the weights, without checking them."""
        return self._gguf or self._open_safetensors()

    def _check_sizes(self, target: ModelSource, sizes: Iterable[tuple[str, object, int]]) -> None:
        """Each of `sizes` is a field of the target's config, the value that is needed or None, and the actual value."""
        for field, needed, actual in sizes:
            if needed not in (None, actual):
                raise ForedraftError(
                    f"{self.name} needs a target whose {field} is {needed}, and that of {target.name} is {actual}; "
                    f"{self._misfit_remedy}."
                )

    def _refuse_unknown(self, tensors: set[str], explanation: str) -> None:
        """A tensor that loading does not read marks a variant, whose drafts would be ruined without an error."""
        if tensors:
            raise ForedraftError(f"{self.name} has the tensor {min(tensors)}, {explanation}.")


def shapes_read_by(load: Callable[[WeightLoader], object], spec: ModelSpec) -> Shapes:
    """The tensors that some loading code asks for, in the order in which it does."""
    recorder = ShapeRecorder(spec)
    load(recorder)
    return recorder.shapes


def check_tensors(checkpoint: Checkpoint, shapes: Shapes) -> None:
    """Refuse a checkpoint that lacks one of these tensors, or has it in another shape."""
    for name, shape in shapes.items():
        checkpoint.check(name, shape)
