"""What a family's file declares: how to read its config, how GGUF stores it, and which models draft for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.keys import Keys
from foredraft.models.spec import ModelSpec


@dataclass(frozen=True)
class GgufLayout:
    architecture: str
    """The value of general.architecture."""
    multimodal: tuple[str, ...] = ()
    """The architectures of multimodal models whose language model has the same layout."""
    interleaved_rope: bool = False
    """Whether llama.cpp's converter reorders the query and key rows so that each pair that RoPE turns is adjacent."""
    has_rope_divisors: bool = False
    """Whether every file has the tensor `rope_freqs`, without which RoPE would be wrong."""
    config_fields: Callable[[Json], Json] = lambda metadata: {}
    """Makes the family's own fields of config.json from the metadata, whose keys lack the architecture's prefix."""
    keys: Keys = field(default_factory=Keys)
    """The keys of the metadata that are not shared by all families."""
    defaults: Json = field(default_factory=dict)
    """The metadata that real files leave out, where all models of the family agree on it."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The fields of `TensorNames` in which the family differs from other GGUF files."""


@dataclass(frozen=True, kw_only=True)
class DraftModel:
    """A published small model that shares its tokenizer with some larger models of the family."""

    base: str
    instruct: str
    """This and `base` are names on the hub."""
    parameters: float
    layers: int
    vocab_sizes: range
    """The targets' vocab_size lies between the size of the tokenizer and the most that it is padded to."""
    end_of_turn: int
    """The token at which the instruction-tuned models stop, and the base models do not."""
    hidden_size: int | None = None
    """The target's hidden size, where other models have a vocabulary of the same size."""
    token: str = ""
    """A token that the target must have, where an earlier generation of the family lacks it."""
    word: str = ""
    """A word that the target's name must contain, where nothing in its files tells it apart."""


@dataclass(frozen=True)
class PublishedDrafter:
    """A drafter that was trained for one checkpoint. It does not suit that model's base or later editions."""

    target: str
    """The checkpoint's name on the hub, without its owner."""
    kind: str
    """The drafter's key in `KINDS`."""
    name: str
    """The drafter's name on the hub."""


@dataclass(frozen=True, kw_only=True)
class Family:
    title: str
    """What people call the family."""
    class_name: str
    """The class that config.json names under `architectures`."""
    multimodal: Mapping[str, str] = field(default_factory=dict)
    """The `model_type` and the class of each multimodal model that has this language model as its `text_config`."""
    defaults: Json
    """What transformers assumes for fields that config.json leaves out."""
    read: Callable[[Json], ModelSpec]
    """Describes a model from its config.json, in which the defaults have been filled in.

    It reads fields with `count`, `flag` and `positive`, which refuse a malformed one by name.
    """
    keys: Keys = field(default_factory=Keys)
    """The keys of config.json that are neither in `defaults` nor shared by all families.

    A key that is listed nowhere is refused if its name suggests that it changes the arithmetic.
    """
    own_code: str | None = None
    """A class that `auto_map` may name, because transformers has since taken that code in. It is never run."""
    gguf: GgufLayout | None = None
    published_drafters: tuple[PublishedDrafter, ...] = ()
    """A target's default drafter is the first of its own that the method can use."""
    draft_models: tuple[DraftModel, ...] = ()
    """The first that fits a target drafts for it if no published drafter does."""
