"""Llama 2 and 3, and the many models that use their layers, such as SmolLM2."""

from foredraft.checkpoints.fields import Json, flag
from foredraft.models.config import read_attention, read_mlp, read_model
from foredraft.models.family import DraftModel, Family, GgufLayout, PublishedDrafter
from foredraft.models.spec import LayerSpec


def read_layer(config: Json, index: int) -> LayerSpec:
    return LayerSpec(mixer=read_attention(config), ffn=read_mlp(config, bias=flag(config, "mlp_bias")))


FAMILY = Family(
    title="Llama 2 and 3",
    class_name="LlamaForCausalLM",
    defaults={"max_position_embeddings": 2048},
    read=lambda config: read_model(config, read_layer),
    gguf=GgufLayout("llama", interleaved_rope=True, defaults={"rope.freq_base": 10_000.0}),
    published_drafters=(
        PublishedDrafter("Llama-3.1-8B-Instruct", "dflash", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        PublishedDrafter("MiniCPM5-2B", "dflash", "openbmb/MiniCPM5-2B-DSpark"),
        PublishedDrafter("Llama-3.1-8B-Instruct", "eagle3", "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3"),
        PublishedDrafter("Llama-3.3-70B-Instruct", "eagle3", "RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3"),
    ),
    draft_models=(
        DraftModel(
            base="HuggingFaceTB/SmolLM2-135M",
            instruct="HuggingFaceTB/SmolLM2-135M-Instruct",
            parameters=135e6,
            layers=30,
            vocab_sizes=range(49_152, 49_281),
            end_of_turn=2,
            hidden_size=2048,
        ),
        DraftModel(
            base="meta-llama/Llama-3.2-1B",
            instruct="meta-llama/Llama-3.2-1B-Instruct",
            parameters=1236e6,
            layers=16,
            vocab_sizes=range(128_256, 128_513),
            end_of_turn=128_009,
        ),
    ),
)
