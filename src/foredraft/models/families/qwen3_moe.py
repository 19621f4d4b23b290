"""Qwen3's mixtures of experts: Qwen3's layers, with experts in place of the MLP in all or most of them."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, flag, malformed
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import read_attention, read_mlp, read_model, read_moe, read_window
from foredraft.models.families import qwen3
from foredraft.models.family import Family, GgufLayout, PublishedDrafter
from foredraft.models.spec import LayerSpec


def read_layer(config: Json, index: int) -> LayerSpec:
    window = read_window(config, index, slides=flag(config, "use_sliding_window"))
    attention = replace(read_attention(config), window=window, qk_norm=True)
    if not isinstance(dense_layers := config.get("mlp_only_layers") or [], list):
        raise malformed("mlp_only_layers", dense_layers, "a list of layers")
    if index in dense_layers or (index + 1) % count(config, "decoder_sparse_step"):
        return LayerSpec(mixer=attention, ffn=read_mlp(config))
    moe = read_moe(config, read_mlp(config, size="moe_intermediate_size"))
    return LayerSpec(mixer=attention, ffn=replace(moe, renormalize=flag(config, "norm_topk_prob")))


FAMILY = Family(
    title="Qwen3 MoE",
    class_name="Qwen3MoeForCausalLM",
    defaults={
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "num_experts_per_tok": 8,
    },
    read=lambda config: read_model(config, read_layer),
    keys=qwen3.KEYS | Keys(used=("mlp_only_layers", "norm_topk_prob")),
    gguf=GgufLayout(
        "qwen3moe",
        multimodal=("qwen3vlmoe",),
        config_fields=lambda metadata: {"norm_topk_prob": metadata["expert_weights_norm"]},
        keys=Keys(used=["expert_weights_norm"]),
        defaults={"expert_weights_norm": True},
    ),
    published_drafters=(PublishedDrafter("Qwen3-30B-A3B", "dflash", "RedHatAI/Qwen3-30B-A3B-speculator.dflash"),),
    draft_models=qwen3.FAMILY.draft_models,
)
