"""config.json of a FlexDraft drafter, in the layout that its authors publish (arXiv 2605.20022).

The settings are under `flexdraft_config` or `dflash_config`. With hidden size H, B masks in a branch and a calibration
of width R, the checkpoint has these tensors:

    tensor                    the authors'       from `foredraft train`
    layers.I.self_attn.*      as the target's    the same, in the tuned layers that have attention
    mask_embedding            [H]                [B, H], with `mask_per_slot`
    mask_per_layer_inputs     none               [B, tuned layers * size], if the target has per-layer inputs
    anchor_bias_mlp.0.weight  [R, 2H]            the same
    anchor_bias_mlp.2.weight  [vocabulary, R]    [H, R], with `anchor_bias_through_head`

Both matrices of the calibration have a bias. The authors also store MLPs and norms, which are never read.

The projectors are never fused, so an output gate is `self_attn.gate_proj`. A layer in which the target reads the keys
and values of an earlier one has `k_proj` and `v_proj` too.

Our calibration is the paper's with its last matrix factored through the target's head. That learns from less data, is
far smaller, and spares a second head in every draft. It also means that the authors' code cannot load our checkpoints.
"""

from dataclasses import dataclass

from foredraft.checkpoints.fields import Json, count, malformed, section
from foredraft.checkpoints.files import FLEX_SECTION
from foredraft.checkpoints.keys import Keys
from foredraft.drafters.loading.identity import Identity, recorded_target
from foredraft.drafters.loading.keys import SUSPECT
from foredraft.models.spec import ModelSpec

_PUBLISHED_RANK = 256
_KEYS = Keys(
    used=(
        *("target_layer_ids", "enable_anchor_bias_logits", "anchor_bias_rank"),
        *("mask_per_slot", "anchor_bias_through_head", "anchor_bias_from_previous"),
    ),
    inert=["mask_token_id"],  # The masks have an embedding of their own.
)


@dataclass(frozen=True, kw_only=True)
class FlexConfig:
    layers: int
    """How many of the target's last layers the masks go through."""
    target_layers: int
    hidden_size: int
    block_size: int
    """The mask tokens in each branch. The first stands in for the bonus token, so there is one draft token fewer."""
    rank: int
    """The width of the calibration, or 0 if there is none."""
    mask_per_slot: bool
    """Whether each slot of a branch has a mask embedding of its own. The paper has one for all slots."""
    through_head: bool
    """Whether the calibration corrects the state that the head reads. The paper's has a head of its own."""
    from_previous: bool
    """Whether the calibration gets the token before each slot. That is the bonus only for the first draft."""
    target: Identity | None
    """The model that it was trained for. Only checkpoints that foredraft wrote record this."""

    @property
    def first_layer(self) -> int:
        return self.target_layers - self.layers

    def cache_layers(self, target: ModelSpec) -> list[int]:
        """For each tuned layer, the layer whose cache it reads."""
        return list(map(target.cache_layer, range(len(target.layers))[-self.layers :]))

    def input_layers(self, target: ModelSpec) -> list[int]:
        """The layers whose states enter those. Training makes the caches' contents from them."""
        return [index - 1 for index in self.cache_layers(target)]


def parse_flex_config(config: Json) -> FlexConfig:
    target = recorded_target(config)
    settings = section(config, FLEX_SECTION) or section(config, "dflash_config")  # as the released file calls it
    _KEYS.check(settings, suspect=SUSPECT)
    layers, target_layers = count(config, "num_hidden_layers"), count(config, "num_target_layers")
    if layers > target_layers:
        raise malformed("num_hidden_layers", layers, f"at most num_target_layers ({target_layers})")
    tuned = settings.get("target_layer_ids")
    if not isinstance(tuned, list) or len(tuned) != layers or tuned != [*range(target_layers - layers, target_layers)]:
        raise malformed("target_layer_ids", tuned, f"the last {layers} of the target's {target_layers} layers")
    calibrated = settings.get("enable_anchor_bias_logits")
    return FlexConfig(
        layers=layers,
        target_layers=target_layers,
        hidden_size=count(config, "hidden_size"),
        block_size=count(config, "block_size", low=2),
        rank=count(settings, "anchor_bias_rank", default=_PUBLISHED_RANK) if calibrated else 0,
        mask_per_slot=bool(settings.get("mask_per_slot")),
        through_head=bool(settings.get("anchor_bias_through_head")),
        from_previous=bool(calibrated and settings.get("anchor_bias_from_previous")),
        target=target,
    )
