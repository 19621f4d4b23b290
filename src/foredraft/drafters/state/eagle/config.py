"""The settings of an EAGLE-3 drafter, from the config.json of each trainer that publishes them.

Which of the target's hidden states a drafter reads depends on the key that lists them:

    key                                                         id j means
    none                                                        the inputs of layers 2, L / 2 and L - 3, of L layers
    eagle_aux_hidden_state_layer_ids, or GGUF's target_layers   the input of layer j
    the same key inside eagle_config, or target_layer_ids       the output of layer j

A run of vLLM 0.32 with a target confirmed the first two rows for safetensors, and the rest follows the trainers' code.
Inside `eagle_config` we follow SpecForge, which writes the key, although vLLM takes those ids for inputs.

A missing embedding or whole head is taken from the target.
"""

from dataclasses import dataclass, replace

from foredraft.checkpoints.fields import Json, count, flag, malformed, section
from foredraft.checkpoints.keys import Keys
from foredraft.drafters.loading.keys import check_settings
from foredraft.errors import ForedraftError
from foredraft.models.config import read_window
from foredraft.models.families import parse_drafter_config
from foredraft.models.names import TensorNames
from foredraft.models.spec import ModelSpec

GGUF_ARCHITECTURE = "eagle3"

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_SPECFORGE = "LlamaForCausalLMEagle3"
# The family whose layer each class uses. `model_type` cannot tell, since it may have been copied from the target.
_FAMILIES = {
    "LlamaForCausalLM": "llama",
    _SPECFORGE: "llama",
    "Eagle3LlamaForCausalLM": "llama",
    "Eagle3Qwen3ForCausalLM": "qwen3",
    "Qwen3Eagle3Model": "qwen3",
}
_KEYS = Keys(
    used=(
        *(_LAYER_IDS, "target_layer_ids", "num_target_layers", "target_hidden_size", "draft_vocab_size"),
        *("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"),
        *("transformer_layer_config", "layer_types", "use_sliding_window"),
    ),
    fixed={
        "parallel_drafting": [False],
        "parallel_draft_step": [1],
        "use_input_layernorm_in_first_layer": [True],
        "use_last_layernorm": [True],
    },
    inert=("draft_num_hidden_layers", "has_lm_head", "next_layer_regular", "parallel_draft_heads_num_layers"),
)


@dataclass(frozen=True, kw_only=True)
class EagleNames(TensorNames):
    """The defaults are those of safetensors. `layers` is the whole prefix of the only layer."""

    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    layers: str = "layers.0"
    hidden_norm: str = "hidden_norm"
    joined_norm: str = "input_norm"

    def in_layer(self, index: int, part: str) -> str:
        return f"{self.layers}.{part}"


@dataclass(frozen=True, kw_only=True)
class EagleConfig:
    decoder: ModelSpec
    """The drafter's one layer, with the target's vocab_size."""
    draft_vocab_size: int
    """The number of tokens in its head."""
    target_hidden_size: int
    target_layers: int | None = None
    """The depth of the model that it was trained for, if the checkpoint says."""
    entered_layers: tuple[int, ...] | None
    """It reads the hidden states that enter these layers of the target. None stands for the paper's three."""
    norm_before_fc: bool
    """Whether the target's hidden states are normalised together, before they are fused."""
    fc_norm: bool = False
    """Whether each of them is normalised on its own."""
    norm_before_residual: bool
    """Whether the residual stream starts from the normalised input state."""
    norm_output: bool = False
    """Whether the state that stands in for the target's at the next depth is taken after the final norm."""
    norm_before_head: bool = True

    @property
    def num_states(self) -> int:
        """How many of the target's hidden states it reads for each token."""
        return len(self.entered_layers) if self.entered_layers else 3

    def aux_hidden_layers(self, target_layers: int) -> list[int]:
        """The target's layers whose outputs it reads. Trainers collect them in the order of the layers."""
        entered = self.entered_layers or (2, target_layers // 2, target_layers - 3)
        return sorted(layer - 1 for layer in entered)


def parse_eagle_config(config: Json) -> EagleConfig:
    is_speculators, architecture = "speculators_model_type" in config, _architecture(config)
    if is_speculators:
        if config["speculators_model_type"] != "eagle3":
            raise variant("speculators_model_type", config["speculators_model_type"])
        layer = section(config, "transformer_layer_config")
        if (family := layer.get("model_type", "qwen3")) not in ("llama", "qwen3"):
            raise variant("transformer_layer_config.model_type", family)
    elif architecture in _FAMILIES:
        layer, family = config, _FAMILIES[architecture]
    else:
        raise variant("architectures", config.get("architectures"))
    settings = {**layer, **config, **section(config, "eagle_config")}
    if settings.get("num_hidden_layers") != 1:
        raise variant("num_hidden_layers", settings.get("num_hidden_layers"))
    decoder = parse_drafter_config({**layer, "model_type": family, "architectures": None, "auto_map": None})
    check_settings(settings, decoder, _KEYS)
    window = decoder.sliding_window or read_window(layer, 0, slides=False)
    # In SpecForge, norm_output says whether the head's input is normalised, and the next depth's never is.
    is_specforge = architecture == _SPECFORGE and not is_speculators
    return EagleConfig(
        decoder=as_eagle_layer(decoder, EagleNames(), window),
        draft_vocab_size=count(settings, "draft_vocab_size", default=decoder.vocab_size),
        target_hidden_size=count(settings, "target_hidden_size", default=decoder.hidden_size),
        target_layers=count(settings, "num_target_layers", default=0, low=0) or None,
        entered_layers=_entered_layers(config),
        norm_before_fc=flag(settings, "norm_before_fc"),
        fc_norm=flag(settings, "fc_norm"),
        norm_before_residual=flag(settings, "norm_before_residual"),
        norm_output=flag(settings, "norm_output") and not is_specforge,
        norm_before_head=not (is_specforge and settings.get("norm_output") is False),
    )


def as_eagle_layer(decoder: ModelSpec, names: EagleNames, window: int | None) -> ModelSpec:
    """Widen an ordinary layer's attention, so that it reads an embedding and a hidden state side by side."""
    [layer] = decoder.layers
    attention = replace(layer.attention, input_size=2 * decoder.hidden_size, window=window)
    return replace(decoder, layers=(replace(layer, mixer=attention),), names=names)


def layer_ids(fields: Json, name: str, shift: int = 0) -> tuple[int, ...]:
    """A list of the target's layers. `shift` is 1 if an id stands for the layer's output, and not for its input."""
    ids = fields.get(name)
    if not isinstance(ids, list) or not ids or not all(type(layer) is int and layer + shift > 0 for layer in ids):
        raise malformed(name, ids, f"a list of layers from {1 - shift} up")
    return tuple(layer + shift for layer in ids)


def variant(name: str, value: object) -> ForedraftError:
    return ForedraftError(
        f"There is no support for the EAGLE variant with {name} = {value!r}; use an EAGLE-3 drafter with one Llama or "
        "Qwen3 layer."
    )


def _architecture(config: Json) -> str | None:
    classes = config.get("architectures") or ["LlamaForCausalLM"]
    return str(classes[0]) if isinstance(classes, list) and len(classes) == 1 else None


def _entered_layers(config: Json) -> tuple[int, ...] | None:
    """speculators lists the layers that the hidden states enter. SpecForge and DeepSpec list those that they leave."""
    for fields, name, shift in (
        (config, _LAYER_IDS, 0),
        (section(config, "eagle_config"), _LAYER_IDS, 1),
        (config, "target_layer_ids", 1),
    ):
        if fields.get(name):
            return layer_ids(fields, name, shift)
    return None
