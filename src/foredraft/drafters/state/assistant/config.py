"""The settings of a Gemma 4 assistant, from its config.json or its GGUF file."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from foredraft.checkpoints.fields import Json, count, flag, malformed, section
from foredraft.checkpoints.keys import Keys
from foredraft.drafters.loading.keys import check_settings
from foredraft.errors import ForedraftError
from foredraft.models.families import parse_drafter_config
from foredraft.models.spec import LayerSpec, ModelSpec

GGUF_ARCHITECTURE = "gemma4-assistant"
MODEL_TYPES = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}

_KEYS = Keys(used=("backbone_hidden_size", "use_ordered_embeddings", "num_centroids", "centroid_intermediate_top_k"))


class Clusters(NamedTuple):
    """The head's tokens lie in `total` equal clusters, of which each row computes the `chosen` best."""

    total: int
    chosen: int


@dataclass(frozen=True, kw_only=True)
class AssistantConfig:
    decoder: ModelSpec
    """Its layers, as if they had keys and values of their own."""
    target_hidden_size: int
    clusters: Clusters | None = None
    prefix: str = ""
    """What the names of its two projections begin with."""

    def spec_for(self, target: ModelSpec) -> ModelSpec:
        """Each layer reads the keys and values of the target's last layer that has any and is of its type."""

        def reading(layer: LayerSpec) -> LayerSpec:
            own = layer.attention
            for index, theirs in reversed(list(enumerate(target.layers))):
                cache = theirs.attention.cache
                if cache and bool(cache.window) == bool(own.window):
                    if cache.head_dim == own.head_dim and own.heads % cache.kv_heads == 0:
                        return replace(layer, mixer=replace(own, kv_from=index))
                    break
            raise ForedraftError("Its heads do not suit the target's keys; use the model that it was made for.")

        return replace(self.decoder, layers=tuple(map(reading, self.decoder.layers)))


def parse_assistant_config(config: Json) -> AssistantConfig:
    own = {"model_type": MODEL_TYPES[config["model_type"]], "architectures": None, "num_kv_shared_layers": 0}
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
    decoder, clusters = parse_drafter_config({**section(config, "text_config"), **own, **tied}), None
    for fields in (config, section(config, "text_config")):
        check_settings(fields, decoder, _KEYS)
    if flag(config, "use_ordered_embeddings"):
        if decoder.vocab_size % (total := count(config, "num_centroids", default=2048)):
            raise malformed("num_centroids", total, f"a divisor of vocab_size ({decoder.vocab_size})")
        clusters = Clusters(total, count(config, "centroid_intermediate_top_k", default=32, high=total))
    target_hidden_size = count(config, "backbone_hidden_size", default=1536)
    return AssistantConfig(decoder=decoder, target_hidden_size=target_hidden_size, clusters=clusters)
