"""Granite 3's mixtures of experts: Granite's layers, with experts in place of the MLP."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json
from foredraft.models.config import read_mlp, read_moe
from foredraft.models.families import granite
from foredraft.models.family import Family, GgufLayout
from foredraft.models.names import TensorNames
from foredraft.models.spec import ModelSpec

NAMES = TensorNames(
    router="block_sparse_moe.router.layer",
    expert_gate_up="block_sparse_moe.input_linear",
    expert_down="block_sparse_moe.output_linear",
)


def read(config: Json) -> ModelSpec:
    dense, moe = granite.read(config), read_moe(config, read_mlp(config))
    return replace(dense, layers=tuple(replace(layer, ffn=moe) for layer in dense.layers), names=NAMES)


FAMILY = Family(
    title="Granite 3 MoE",
    class_name="GraniteMoeForCausalLM",
    defaults={**granite.FAMILY.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    read=read,
    gguf=GgufLayout(
        "granitemoe", interleaved_rope=True, config_fields=granite.read_gguf_fields, keys=granite.GGUF_KEYS
    ),
)
