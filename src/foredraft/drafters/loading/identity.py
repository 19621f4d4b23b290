"""Which model a drafter, or its training data, was made for."""

import hashlib
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields

from foredraft.checkpoints.fields import Json, malformed, section
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.models.views import with_views
from foredraft.models.weights import tensor_shapes
from foredraft.ops.dtype import DType, Tensor

OWN_SECTION = "foredraft"
FORMAT = 1
"""The version of the format of a drafter's checkpoint."""

_SAMPLED_ROWS = 4


@dataclass(frozen=True, kw_only=True)
class Identity:
    name: str
    architecture: str
    hidden_size: int
    num_hidden_layers: int
    tokenizer: str
    """A hash of the vocabulary."""
    weights: str
    """A hash of a sample of the weights."""
    norms: str | None = None
    """A hash of the normalisation weights, which quantised copies keep as they are."""
    converted: bool = False
    """Whether it was such a copy, or may have been."""

    def check_shape(self, owner: str, target: ModelSource, tokenizer: str) -> None:
        """Refuse a target that `owner`, which was made for this model, cannot serve. It needs none of its weights."""
        config = target.config
        for field, ours, theirs in (
            ("architecture", _layers_of(self.architecture), _layers_of(config.architecture)),
            ("hidden_size", self.hidden_size, config.hidden_size),
            ("num_hidden_layers", self.num_hidden_layers, len(config.layers)),
            ("tokenizer", self.tokenizer, tokenizer),
        ):
            if ours != theirs:
                raise ForedraftError(
                    f"{owner} was made for {self.name}, and {target.name} has another {field} ({theirs}, not {ours}); "
                    "use that model, or make a drafter for this one with `foredraft train`."
                )

    def has_weights_of(self, target: ModelSource) -> bool:
        """Rounding changes the matrices by more than most fine-tunes do, so of a copy only the norms can tell."""
        if self.converted or target.converted:
            return self.norms in (None, _norms_digest(target))
        return self.weights == _weights_digest(target)


def identify(source: ModelSource, tokenizer: str) -> Identity:
    return Identity(
        name=source.name,
        architecture=source.config.architecture,
        hidden_size=source.config.hidden_size,
        num_hidden_layers=len(source.config.layers),
        tokenizer=tokenizer,
        weights=_weights_digest(source),
        norms=_norms_digest(source),
        converted=source.converted,
    )


def recorded_target(config: Json) -> Identity | None:
    """The target that a drafter's config.json says it was trained for, if it says so."""
    if not (own := section(config, OWN_SECTION)):
        return None
    if own.get("format") != FORMAT:
        raise ForedraftError(
            f"This drafter is in format {own.get('format')!r}, and this release reads {FORMAT}; upgrade foredraft."
        )
    target = section(own, "target")
    if missing := [field.name for field in fields(Identity) if field.default is MISSING and field.name not in target]:
        raise malformed(f"{OWN_SECTION}.target.{missing[0]}", None, "as training wrote it")
    return Identity(**{field.name: target[field.name] for field in fields(Identity) if field.name in target})


def _layers_of(architecture: str) -> str:
    """Mistral's layers are Llama's, and its GGUF files call themselves Llama."""
    return "llama" if architecture == "mistral" else architecture


def _norms_digest(source: ModelSource) -> str:
    spec, checkpoint = source.config, source.weights()
    names, layers = spec.names, range(len(spec.layers))
    norms = (names.in_layer(index, part) for index in layers for part in (names.attention_norm, names.mlp_norm))
    return _digest(checkpoint.read(f"{name}.weight", [spec.hidden_size]) for name in norms)


def _weights_digest(source: ModelSource) -> str:
    """A hash of the first rows of some matrices that even a low-rank fine-tune changes."""
    spec, checkpoint = source.config, with_views(source.weights(), source.config)
    names, layers, shapes = spec.names, len(spec.layers), tensor_shapes(spec)
    candidates = (
        f"{names.in_layer(index, part)}.weight"
        for index in (0, layers // 2, layers - 1)
        for part in (names.value, names.delta_out, names.conv_out, names.down, names.expert_down)
    )
    sampled = [name for name in candidates if name in shapes]
    first_chunks = (next(checkpoint.read_chunks(name, shapes[name]))[1] for name in sampled)
    return _digest(rows[:_SAMPLED_ROWS] for rows in first_chunks)


def _digest(tensors: Iterable[Tensor]) -> str:
    """The values are rounded to bf16 first, so that a copy of a model in wider numbers has the same hash."""
    return hashlib.sha256(b"".join(tensor.astype(DType.BF16.block).tobytes() for tensor in tensors)).hexdigest()[:16]
