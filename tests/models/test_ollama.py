"""Headers as Ollama's converter writes them, against llama.cpp's. `make test-gguf` also compares the logits."""

import numpy as np
import pytest
from gguf_files import tokenizer_metadata, write
from tiny import VOCAB_SIZE

from foredraft import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.text.tokenizer import Tokenizer

SIZES = {"block_count": 6, "context_length": 512, "embedding_length": 32, "feed_forward_length": 32}
SIZES |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
GEMMA = {"attention.sliding_window": 8, "rope.freq_base_swa": 2e4}
NO_BASES = {"rope.freq_base": None, "rope.freq_base_swa": None}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
SSM = {f"ssm.{size}": 4 for size in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")}


@pytest.fixture
def opened(tmp_path, target):
    def open_header(architecture, own, tensors=(), **tokenizer):
        metadata = {f"{architecture}.{key}": value for key, value in (SIZES | own).items()}
        metadata |= vocabulary | {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
        arrays = {name: np.ones(8 if "rope" in name else (32, 32), np.float32) for name in tensors}
        arrays["token_embd.weight"] = np.ones((VOCAB_SIZE, 32), np.float32)
        return ModelSource(write(tmp_path / "blob", metadata | {"general.architecture": architecture}, arrays))

    vocabulary = tokenizer_metadata(target) | {"tokenizer.chat_template": None}
    open_header.tokens = vocabulary["tokenizer.ggml.tokens"]
    return open_header


@pytest.mark.parametrize(
    ("architecture", "usual", "changes"),
    [
        (
            "gemma3",
            GEMMA | {"rope.freq_base": 3e6},
            NO_BASES | {"rope.global.freq_base": 3e6, "rope.local.freq_base": 2e4, "final_logit_softcapping": 30.0},
        ),
        *(
            (
                "gemma3",
                {"attention.sliding_window": 8, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0} | size,
                dict.fromkeys(("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"))
                | {"rope.freq_base": None, "vision.block_count": 27},
            )
            for size in ({"context_length": 131_072}, {"block_count": 34})
        ),
        (
            "mistral3",
            YARN
            | {"rope.scaling.yarn_beta_fast": 9.0, "rope.scaling.yarn_log_multiplier": 1.0}
            | {"attention.temperature_scale": 0.1},
            {"rope.scaling.yarn_beta_fast": None, "rope.scaling.yarn_log_multiplier": None}
            | {"rope.scaling.beta_fast": 9.0, "rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
            | {"attention.temperature_scale": None, "rope.scaling_beta": 0.1, "spatial_merge_size": 2},
        ),
        (
            "qwen35",
            SSM | {"attention.head_count_kv": 1, "full_attention_interval": 3},
            {"attention.head_count_kv": [0, 0, 1] * 2, "full_attention_interval": None, "ssm.v_head_reordered": True}
            | {"mrope_sections": [2, 3, 3], "rope.mrope_interleaved": True, "image_token_id": 7},
        ),
        (
            "qwen3moe",
            EXPERTS | {"expert_weights_norm": False},
            {"expert_weights_norm": None, "norm_top_k_prob": False},
        ),
    ],
)
def test_settings_under_other_names_or_left_out(opened, architecture, usual, changes):
    tower = ["v.patch_embd.weight", "mm.0.weight"]
    assert opened(architecture, usual | changes, tower).config == opened(architecture, usual).config


def test_gpt_oss(opened):
    usual = YARN | EXPERTS | {"attention.sliding_window": 8}
    parts = {"attn_out.bias": "attn_output.bias", "attn_sinks": "attn_sinks.weight"}
    parts |= {"attn_out.weight": "attn_output.weight", "ffn_norm.weight": "post_attention_norm.weight"}
    theirs = opened("gpt-oss", usual, [f"blk.0.{part}" for part in parts.values()], pre="gpt-4o")
    ours = opened("gptoss", usual | {"rope.scaling.type": None}, [f"blk.0.{part}" for part in parts], pre="default")
    assert (ours.config, ours.vocabulary) == (theirs.config, theirs.vocabulary)
    assert ours.weights().names() == theirs.weights().names()


def test_lfm2(opened):
    usual, gate = {"attention.head_count_kv": [0, 2] * 3, "shortconv.l_cache": 3}, "blk.0.ffn_gate.weight"
    theirs = opened("lfm2", usual, ["token_embd_norm.weight", gate], pre="lfm2")
    ours = opened("lfm2", usual | {"feed_forward_length": 48}, ["output_norm.weight", gate], pre="default")
    assert (ours.config, ours.vocabulary) == (theirs.config, theirs.vocabulary)


def test_gemma_4_is_not_tokenized_by_scores(opened):
    own = GEMMA | {"attention.key_length": 16, "attention.key_length_swa": 16, "attention.head_count_kv": 2}
    same = {"tensors": ["rope_freqs.weight"], "merges": ["a b"]}
    theirs = opened("gemma4", own, model="gemma4", add_space_prefix=False, add_bos_token=True, **same)
    assert opened("gemma4", own, model="llama", add_bos_token=False, **same).vocabulary == theirs.vocabulary
    with pytest.raises(ForedraftError, match="lacks the tensor rope_freqs"):
        opened("gemma4", own)


def test_gemma_3_gets_a_chat_template_and_loses_the_token_for_images(opened):
    pieces = ["\N{LOWER ONE EIGHTH BLOCK}", "\n", *map(chr, range(33, 127))]
    pieces += [f"<unused{index}>" for index in range(256 - len(pieces))]
    tokens = [*pieces, "<bos>", "<start_of_turn>", "<end_of_turn>", "<image_soft_token>"]
    fields = {"tokens": tokens, "token_type": [1] * 256 + [3] * 4, "scores": [0.0] * 260, "bos_token_id": 256}
    source = opened("gemma3", GEMMA | {"mm.tokens_per_image": 256}, model="llama", eos_token_id=None, **fields)
    tokenizer = Tokenizer(source.vocabulary, "gemma3")
    assert (tokenizer.size, source.config.eos_token_ids) == (VOCAB_SIZE, {258})
    assert tokenizer.encode("a") == [256, tokens.index("a")]
    turns = {"system": "Be brief.", "user": "Hi "}
    prompt = tokenizer.encode_chat([{"role": role, "content": text} for role, text in turns.items()])
    assert tokenizer.decode(prompt) == "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"


def test_early_llama_3_and_lists_of_end_tokens(opened):
    tokens = [*opened.tokens[:256], "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"]
    early = opened("llama", {}, tokens=tokens, pre=None, eos_token_id=256)
    assert (early.vocabulary.pre_tokenizer, early.config.eos_token_ids) == ("llama-bpe", {256, 258})
    assert opened("mistral3", {}, pre="default").vocabulary.pre_tokenizer == "tekken"
    assert opened("llama", {}, eos_token_ids=[5, 9]).config.eos_token_ids == {5, 9, 256, 258}
