"""Which model a drafter, or its training data, was made for."""

import hashlib
from dataclasses import MISSING, dataclass, fields

import torch

from foredraft.errors import ForedraftError
from foredraft.models.config import Json, malformed, section
from foredraft.models.source import ModelSource

OWN_SECTION = "foredraft"
FORMAT = 1
"""Of a drafter's checkpoint."""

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
            ("num_hidden_layers", self.num_hidden_layers, config.layers),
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
        num_hidden_layers=source.config.layers,
        tokenizer=tokenizer,
        weights=_weights_digest(source),
        norms=_norms_digest(source),
        converted=source.converted,
    )


def recorded_target(config: Json) -> Identity | None:
    """From a drafter's config.json."""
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
    """Mistral's are Llama's, and its GGUF files say so."""
    return "llama" if architecture == "mistral" else architecture


def _norms_digest(source: ModelSource) -> str:
    config, checkpoint, digest = source.config, source.weights(), hashlib.sha256()
    for layer in range(config.layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            norm = checkpoint.read(f"model.layers.{layer}.{name}.weight", [config.hidden_size])
            digest.update(norm.to(torch.bfloat16).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def _weights_digest(source: ModelSource) -> str:
    """Of layers that even a low-rank fine-tune changes. A copy in wider numbers has the same one."""
    config, checkpoint, digest = source.config, source.weights(), hashlib.sha256()
    shapes = {
        "self_attn.v_proj": [config.kv_heads * config.head_dim, config.hidden_size],
        "mlp.down_proj": [config.hidden_size, config.intermediate_size],
    }
    for layer in (0, config.layers // 2, config.layers - 1):
        for name, shape in shapes.items():
            _, rows = next(checkpoint.read_chunks(f"model.layers.{layer}.{name}.weight", shape))
            digest.update(rows[:_SAMPLED_ROWS].to(torch.bfloat16).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
