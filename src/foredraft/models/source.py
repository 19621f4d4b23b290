"""Where a model comes from: a folder, a GGUF file or a name on the hub."""

import copy
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from foredraft.checkpoints import hub
from foredraft.checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    VOCABULARIES,
    WEIGHTS,
    HoldsGgufError,
    check_layout,
    first_parts,
    gguf_models,
    gguf_parts,
    is_adapter,
    is_eagle_drafter,
    is_gguf,
    is_trained_drafter,
    list_folder,
    read_json,
    weight_files,
)
from foredraft.checkpoints.gguf.choice import drafters_beside
from foredraft.checkpoints.gguf.vocabulary import GgufVocabulary
from foredraft.checkpoints.peft import Adapter, MergedCheckpoint
from foredraft.checkpoints.peft_config import parse_adapter_config
from foredraft.checkpoints.quantized.config import MXFP4
from foredraft.checkpoints.quantized.tensors import QuantizedCheckpoint
from foredraft.checkpoints.safetensors import Checkpoint, read_start
from foredraft.errors import ForedraftError
from foredraft.models.families import parse_config
from foredraft.models.generation import read_sampling_defaults
from foredraft.models.naming import HubName, hub_name, ollama_name, resolved
from foredraft.models.sizes import SizeRecorder, TensorTypes
from foredraft.models.spec import ModelSpec
from foredraft.models.weights import active_parameter_count, head_name, load_with, parameter_count, tensor_shapes
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Backend
from foredraft.params import Quantization

_NAME_KEYS = ("general.name", "general.source.url", "general.source.repo_url")


class ModelFiles:
    """Only the small files have been fetched; `weight_paths` gets the rest. A GGUF model has no small files."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise ForedraftError(f"A model must be a hub name or a folder, or a GGUF file, not {model!r}.")
        self.name = os.fspath(model := resolved(model))
        self.ollama = ollama_name(model)
        self._repository: tuple[str, Path] | None = None
        self._hub_gguf: tuple[str, str] | None = None
        place = str(self.ollama.weights()) if self.ollama else self.name
        on_hub = None if self.ollama else hub_name(model)
        self.folder, self.names = self._open_on_hub(on_hub) if on_hub else _open_local(place)
        is_file = not on_hub and os.path.isfile(os.path.expanduser(place))
        self.gguf = next((self.folder / file for file in (self.names if is_file else gguf_models(self.names))), None)
        self.json = {} if self.gguf or is_adapter(self.names) else read_json(self.folder / CONFIG)
        """Its config.json."""

    def _open_on_hub(self, name: HubName) -> tuple[Path, set[str]]:
        file = name.file or hub.cached_gguf(name.repository, name.tag)
        if not (file or name.tag):
            with suppress(HoldsGgufError):
                folder, names = hub.fetch_small_files(name.repository)
                self._repository = (name.repository, folder)
                return folder, names
        self._hub_gguf = name.repository, file or hub.published_gguf(name.repository, name.tag)
        return _only(hub.fetch_gguf(*self._hub_gguf))

    def drafters_beside(self) -> dict[str, str]:
        """The drafters in a GGUF model's repository or folder, by their `drafter_word`. This makes no request."""
        if self._hub_gguf:
            place, file = self._hub_gguf
            files = hub.known_ggufs(place)
        elif self.gguf:
            place, file = str(self.folder), self.gguf.name
            files = first_parts(path.name for path in self.folder.glob("*.gguf"))
        else:
            return {}
        return {word: f"{place}/{drafter}" for word, drafter in drafters_beside(file, files).items()}

    def part(self, subfolder: str) -> "ModelFiles":
        """A model that is kept inside this one's folder."""
        if self._repository is None:
            return ModelFiles(self.folder / subfolder)
        part = copy.copy(self)
        part.name, part.folder = f"{self.name}/{subfolder}", self.folder / subfolder
        part.names, part.json = {CONFIG, WEIGHTS}, read_json(part.folder / CONFIG)
        return part

    def weight_paths(self, extra: Iterable[str] = ()) -> list[Path]:
        """The files of weights, followed by the `extra` files. Those that are not in the cache are downloaded."""
        paths = [self.folder / file for file in (*weight_files(self.folder, self.names), *extra)]
        if self._repository:
            name, root = self._repository
            hub.fetch_weights(name, root, [path.relative_to(root).as_posix() for path in paths])
        return paths

    def paths(self) -> list[Path]:
        """Every file that loading may read, with those of an adapter's base model. Weights are downloaded."""
        if self.gguf:
            manifest = [self.ollama.manifest] if self.ollama else []
            return [*map(self.gguf.with_name, gguf_parts(self.gguf.name)), *manifest]
        small = [path for pattern in hub.SMALL_FILES for path in sorted(self.folder.glob(pattern)) if path.is_file()]
        if not is_adapter(self.names):
            return [*self.weight_paths(), *small]
        base = _base_files(parse_adapter_config(read_json(self.folder / ADAPTER_CONFIG)).base)
        return [*self.weight_paths(), *small, *([] if is_adapter(base.names) else base.paths())]

    def open_if_present(self, open_weights: Callable[[], Checkpoint]) -> Checkpoint | None:
        """Open the weights for an estimate, unless they have to be downloaded. Loading will report any damage."""
        with suppress(ForedraftError):
            if self.gguf or all((self.folder / file).is_file() for file in weight_files(self.folder, self.names)):
                return open_weights()
        return None


class ModelSource:
    """A decoder that is known to be supported, before its weights are downloaded."""

    kind = "a whole model"

    def __init__(self, model: str | os.PathLike[str] | ModelFiles) -> None:
        files = model if isinstance(model, ModelFiles) else ModelFiles(model)
        self.name, self.folder, self.files = files.name, files.folder, files
        self._format = _Gguf(files) if files.gguf else _Adapted(files) if is_adapter(files.names) else _Whole(files)
        self.config: ModelSpec = self._format.config
        self.vocabulary: Path | GgufVocabulary = self._format.vocabulary
        """What its `Tokenizer` is made from."""
        # gpt-oss was published in MXFP4, so that is no copy.
        is_quantized_copy = self.config.quantization is not None and self.config.quantization.method != MXFP4
        self.converted = files.gguf is not None or is_quantized_copy
        """Whether its matrices may have been rounded on their way from the original model."""
        self.recorded_names = self._format.recorded_names if isinstance(self._format, _Gguf) else []
        """What a GGUF file's metadata calls the model, and where it says that the original is."""
        self._has_announced = False

    @cached_property
    def quantized(self) -> DType | None:
        """The type in which most weights of its layers are stored, if that is a quantised one.

        MXFP4 does not count, since gpt-oss has no other form, and every back end has to run it.
        """
        if not self.converted:
            return None
        types, counts = TensorTypes(self.config, self.header), Counter[DType]()
        for name, shape in tensor_shapes(self.config).items():
            if name.startswith(self.config.names.layers) and len(shape) == 2:
                counts[types.of(name.removesuffix(".weight"), shape[1])[0]] += math.prod(shape)
        [(dtype, _)] = counts.most_common(1)
        return dtype if dtype.quantized and dtype is not DType.MXFP4 else None

    @cached_property
    def header(self) -> Checkpoint | None:
        """Its weights, if they can be opened without a download."""
        return self._format.files.open_if_present(self._format.weights)

    @cached_property
    def expected_head(self) -> str:
        """What `head_name` will probably be."""
        return head_name(self.config, self.header, chunks=1)

    @cached_property
    def parameter_count(self) -> int:
        return parameter_count(self.config)

    @cached_property
    def active_parameter_count(self) -> int:
        return active_parameter_count(self.config)

    def weight_bytes(self, backend: Backend, quantize: Quantization | None, spec: ModelSpec | None = None) -> int:
        """The memory that its weights will take on that back end. `spec` replaces its own config."""
        recorder = SizeRecorder(spec or self.config, self.header, backend, quantize=quantize)
        return load_with(recorder, self.expected_head).nbytes

    def requantized_bytes(self, backend: Backend, quantize: Quantization) -> int:
        """What the model would take if its original floats were quantised so, whatever these files hold."""
        if not self.quantized:
            return self.weight_bytes(backend, quantize)
        recorder = SizeRecorder(replace(self.config, quantization=None), None, backend, quantize=quantize)
        return load_with(recorder, self.expected_head).nbytes

    def weights(self) -> Checkpoint:
        """Open the weights, after downloading those that are not in the cache."""
        checkpoint = self._format.weights()
        if not self._has_announced and checkpoint.widened:
            self._has_announced = True
            logging.getLogger("foredraft").warning(
                "The %s weights of %s are widened to int8, because no kernel takes them as they are. They are rounded "
                "again, and may take more memory than in the file; a GGUF file in Q4_K_M or Q8_0 runs unchanged.",
                *(", ".join(checkpoint.widened), self.name),
            )
        return checkpoint


class _Whole:
    """A whole model in safetensors, as transformers saves it."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, self.vocabulary = files, files.folder
        generation = read_json(files.folder / GENERATION_CONFIG) if GENERATION_CONFIG in files.names else {}
        if is_trained_drafter(files.json) or is_eagle_drafter(files.json):
            raise ForedraftError(
                f"{files.name} is a trained drafter, not a whole model; give it as the draft of the model it is for."
            )
        with prefixed(files.name):
            self.config = parse_config(files.json, generation)
        weight_files(files.folder, files.names)

    def weights(self) -> Checkpoint:
        name, paths, settings = self.files.name, self.files.weight_paths(), [self.files.folder / CONFIG]
        if self.config.quantization:
            return QuantizedCheckpoint(name, paths, settings, self.config.quantization)
        return Checkpoint(name, paths, settings)


class _Adapted:
    """A PEFT adapter on its base model. Its own weights are fetched at once, since they can change the shape."""

    def __init__(self, files: ModelFiles) -> None:
        self._settings = files.folder / ADAPTER_CONFIG
        fields = read_json(self._settings)
        with prefixed(files.name):
            config = parse_adapter_config(fields)
        with prefixed(f"The base model of {files.name} (base_model_name_or_path in its {ADAPTER_CONFIG})"):
            base = _base_files(config.base)
            if base.gguf or is_adapter(base.names):
                raise ForedraftError(f"{base.name} is not a whole model in safetensors; name the original model.")
            self._base = _Whole(base)
            if self._base.config.quantization:
                raise ForedraftError(
                    f"{base.name} is quantised, so an adapter cannot be merged into it; name the original model."
                )
        self.files = base
        """Those whose weights may still have to be downloaded."""
        self._adapter = Adapter(files.name, config, *files.weight_paths())
        self.config = replace(
            self._base.config,
            vocab_size=self._adapter.vocab_size or self._base.config.vocab_size,
            tied_head=self._base.config.tied_head and not self._adapter.unties_head,
        )
        self.vocabulary = files.folder if files.names.intersection(VOCABULARIES) else base.folder

    def weights(self) -> Checkpoint:
        base, untie = self.files, self._base.config.tied_head and not self.config.tied_head
        return MergedCheckpoint(self._adapter, base.weight_paths(), [self._settings, base.folder / CONFIG], untie=untie)


class _Gguf:
    def __init__(self, files: ModelFiles) -> None:
        # The gguf library is slow to import, and other formats do not need it.
        from foredraft.checkpoints.gguf.file import read_gguf
        from foredraft.models.gguf import GgufModel

        assert files.gguf
        file = read_gguf(files.gguf)
        with prefixed(files.name):
            model = GgufModel(files.name, file)
        self.files, self.config, self.vocabulary = files, model.spec, model.vocabulary
        if files.ollama:
            own = read_sampling_defaults(files.ollama.sampling(), f"the parameters of {files.name}")
            self.config = replace(self.config, sampling_defaults={**self.config.sampling_defaults, **own})
        self._checkpoint = model.checkpoint
        self.recorded_names = [str(file.metadata[key]) for key in _NAME_KEYS if file.metadata.get(key)]

    def weights(self) -> Checkpoint:
        return self._checkpoint


@contextmanager
def prefixed(subject: str) -> Iterator[None]:
    """Begin the message of any refusal with what it is about."""
    try:
        yield
    except ForedraftError as error:
        raise ForedraftError(f"{subject}: {error}") from error


def _base_files(name: str) -> ModelFiles:
    """An adapter's base is never a short name, since any model of that name would pass for it."""
    return ModelFiles(name if "/" in name else Path(name))


def _open_local(name: str) -> tuple[Path, set[str]]:
    path = Path(os.path.expanduser(name)).absolute()
    if os.path.isdir(path):
        files = list_folder(path)
        if len(gguf_models(files)) != 1:
            check_layout(name, files)
        return path, files
    if is_gguf(name):
        if not os.path.isfile(path):
            raise ForedraftError(f"There is no file {name!r}; give a GGUF file's path, or OWNER/NAME/FILE.gguf.")
        return _only(path)
    if os.path.isfile(path):
        if read_start(path).startswith(b"GGUF"):
            return _only(path)
        raise ForedraftError(f"{name} is a file; give the folder that holds {CONFIG} and the weights, or a .gguf file.")
    raise ForedraftError(f"There is no folder {name!r}; give a model's folder, or its hub name as OWNER/NAME.")


def _only(file: Path) -> tuple[Path, set[str]]:
    return file.parent, {file.name}
