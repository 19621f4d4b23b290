"""Dense Qwen3: Llama's layers with an RMSNorm on each head of the queries and keys."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.keys import Keys
from foredraft.models.config import read_attention, read_mlp, read_model
from foredraft.models.config_keys import WINDOW_KEYS
from foredraft.models.families import qwen2
from foredraft.models.family import DraftModel, Family, GgufLayout, PublishedDrafter
from foredraft.models.spec import LayerSpec

KEYS = WINDOW_KEYS | Keys(fixed={"use_qk_norm": [True]})


def read_layer(config: Json, index: int) -> LayerSpec:
    attention = replace(read_attention(config), window=qwen2.read_qwen_window(config, index), qk_norm=True)
    return LayerSpec(mixer=attention, ffn=read_mlp(config))


FAMILY = Family(
    title="Qwen3",
    class_name="Qwen3ForCausalLM",
    multimodal={"qwen3_vl": "Qwen3VLForConditionalGeneration"},
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    read=lambda config: read_model(config, read_layer),
    keys=KEYS,
    gguf=GgufLayout("qwen3", multimodal=("qwen3vl",)),
    published_drafters=(
        PublishedDrafter("Qwen3-4B", "dflash", "deepseek-ai/dspark_qwen3_4b_block7"),
        PublishedDrafter("Qwen3-8B", "dflash", "deepseek-ai/dspark_qwen3_8b_block7"),
        PublishedDrafter("Qwen3-14B", "dflash", "deepseek-ai/dspark_qwen3_14b_block7"),
        PublishedDrafter("Qwen3-4B", "eagle3", "deepseek-ai/eagle3_qwen3_4b_ttt7"),
        PublishedDrafter("Qwen3-8B", "eagle3", "RedHatAI/Qwen3-8B-speculator.eagle3"),
        PublishedDrafter("Qwen3-14B", "eagle3", "RedHatAI/Qwen3-14B-speculator.eagle3"),
        PublishedDrafter("Qwen3-32B", "eagle3", "RedHatAI/Qwen3-32B-speculator.eagle3"),
    ),
    draft_models=(
        DraftModel(
            base="Qwen/Qwen3-0.6B-Base",
            instruct="Qwen/Qwen3-0.6B",
            parameters=596e6,
            layers=28,
            vocab_sizes=range(151_669, 152_065),
            end_of_turn=151_645,
        ),
    ),
)
