"""Which model a drafter, or its training data, was made for."""

import hashlib
import logging
from dataclasses import dataclass

import torch

from foredraft.errors import ForedraftError
from foredraft.model.source import ModelSource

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

    def check_shape(self, owner: str, target: ModelSource, tokenizer: str) -> None:
        """Refuse a target that `owner`, which was made for this model, cannot serve. It needs none of its weights."""
        config = target.config
        for field, ours, theirs in (
            ("architecture", self.architecture, config.architecture),
            ("hidden_size", self.hidden_size, config.hidden_size),
            ("num_hidden_layers", self.num_hidden_layers, config.layers),
            ("tokenizer", self.tokenizer, tokenizer),
        ):
            if ours != theirs:
                raise ForedraftError(
                    f"{owner} was made for {self.name}, and {target.name} has another {field} ({theirs}, not {ours}); "
                    "use that model, or make a drafter for this one with `foredraft train`."
                )

    def check_weights(self, owner: str, target: ModelSource) -> None:
        if self.weights != _weights_digest(target):
            logging.getLogger("foredraft").warning(
                "%s was trained for %s, and %s has other weights. The text is unaffected, but fewer drafts may be "
                "kept; `foredraft train --init` adapts a drafter.",
                *(owner, self.name, target.name),
            )


def identify(source: ModelSource, tokenizer: str) -> Identity:
    return Identity(
        name=source.name,
        architecture=source.config.architecture,
        hidden_size=source.config.hidden_size,
        num_hidden_layers=source.config.layers,
        tokenizer=tokenizer,
        weights=_weights_digest(source),
    )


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
