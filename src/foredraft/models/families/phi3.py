"""Phi-3, Phi-3.5 and Phi-4: Mistral's layers in fused tensors, some with LongRoPE over a part of each head."""

from foredraft.checkpoints.fields import Json, section
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import read_model
from foredraft.models.config_keys import WINDOW_KEYS
from foredraft.models.families import mistral
from foredraft.models.family import Family, GgufLayout
from foredraft.models.spec import ModelSpec


def read(config: Json) -> ModelSpec:
    scaling = section(config, "rope_scaling")
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # the first releases' names for LongRoPE
        config = {**config, "rope_scaling": {**scaling, "rope_type": "longrope"}}
    return read_model(config, mistral.read_layer)


FAMILY = Family(
    title="Phi-3 and Phi-4",
    class_name="Phi3ForCausalLM",
    defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    read=read,
    keys=WINDOW_KEYS | Keys(fixed={"full_attn_mod": [1]}),
    own_code="modeling_phi3.Phi3ForCausalLM",
    gguf=GgufLayout("phi3", defaults={"rope.freq_base": 10_000.0}),
)
