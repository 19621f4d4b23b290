"""A PEFT adapter's settings, read from its adapter_config.json as the peft library reads them."""

import math
import os
import re
from dataclasses import dataclass

from foredraft.checkpoints.fields import Json, malformed, positive, section
from foredraft.errors import ForedraftError

MERGE_FIRST = "merge it with peft's merge_and_unload, and give the saved model"

# Each of these makes an adapter something other than a product added to each weight of the base model.
_VARIANTS = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
_KNOWN_SWITCHES = ("use_rslora", "use_dora", "eva_config", "megatron_config", "runtime_config")
# The others, such as PiSSA and LoftQ, begin by changing the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    base: str
    alpha: float
    alphas: list[tuple[re.Pattern[str], float]]
    """For the layers that have another. The first that matches counts."""
    rank_stabilised: bool
    dora: bool

    def scale(self, layer: str, rank: int) -> float:
        alpha = next((alpha for pattern, alpha in self.alphas if pattern.fullmatch(layer)), self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilised else rank)


def parse_adapter_config(config: Json) -> AdapterConfig:
    _refuse_variants(config)
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise malformed("base_model_name_or_path", base, "the base model's hub name or folder")
    if (revision := config.get("revision")) not in (None, "main") and not os.path.isdir(base):
        raise ForedraftError(
            f"The adapter is for revision {revision!r} of {base}; download that with `hf download --revision`, and set "
            "base_model_name_or_path in adapter_config.json to its folder."
        )
    patterns = section(config, "alpha_pattern")
    try:
        alphas = [(re.compile(rf"(.*\.)?({key})"), positive(patterns, key)) for key in patterns]
    except re.error as error:
        raise malformed("alpha_pattern", patterns, "keyed by regular expressions") from error
    return AdapterConfig(
        base=base,
        alpha=positive({"lora_alpha": 8, **config}, "lora_alpha"),
        alphas=alphas,
        rank_stabilised=bool(config.get("use_rslora")),
        dora=bool(config.get("use_dora")),
    )


def _refuse_variants(config: Json) -> None:
    """peft switches its variants on with fields named use_... or ..._config, so new ones are refused too."""
    if (kind := config.get("peft_type")) != "LORA":
        raise ForedraftError(f"There is no support for adapters of the peft_type {kind!r}; {MERGE_FIRST}.")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ForedraftError(f"The adapter has the task_type {task!r}; use one for CAUSAL_LM.")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise ForedraftError(f"There is no support for adapters with init_lora_weights {start!r}; {MERGE_FIRST}.")
    for name, value in config.items():
        switch = (name.startswith("use_") or name.endswith("_config")) and name not in _KNOWN_SWITCHES
        if value and (switch or name in _VARIANTS):
            raise ForedraftError(f"There is no support for adapters with {name}; {MERGE_FIRST}.")
