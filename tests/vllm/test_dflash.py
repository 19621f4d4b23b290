"""A DFlash checkpoint in vLLM's own `dflash` method, without the plugin."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding, rotate_half
from vllm_engines import DRAFT, counting, engine, recording, run_backlog

TARGET = DRAFT
REQUESTS = 2


@pytest.fixture(scope="module")
def exported_drafter(tmp_path_factory):
    """The folder of a drafter for TARGET. Its weights are random."""
    hidden, inner, heads, head_dim, layers, taps = 576, 1536, 9, 64, 2, [1, 10, 18, 27]
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": 6,
        "num_target_layers": 30,
        "dflash_config": {"mask_token_id": 16, "target_layer_ids": taps},
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": head_dim,
        "vocab_size": 49152,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000.0,
        "rope_scaling": None,
        "hidden_act": "silu",
        "attention_bias": False,
        "dtype": "bfloat16",
        "layer_types": ["full_attention"] * layers,
        "sliding_window": None,
        "use_sliding_window": False,
        "max_position_embeddings": 8192,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "tie_word_embeddings": False,
        "foredraft": {"target": TARGET},
    }
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        **{f"self_attn.{name}_proj": [heads * head_dim, hidden] for name in "qkv"},
        "self_attn.o_proj": [hidden, heads * head_dim],
        "self_attn.q_norm": [head_dim],
        "self_attn.k_norm": [head_dim],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {"fc": [hidden, len(taps) * hidden], "hidden_norm": [hidden], "norm": [hidden]}
    shapes |= {f"layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = (1 + 0.3 * noise if name.endswith("norm") else noise / shape[1] ** 0.5).bfloat16()
    folder = tmp_path_factory.mktemp("dflash")
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def plain():
    with engine(TARGET) as llm:
        return run_backlog(llm, REQUESTS)


def normalise_context_keys(model, keys):
    """vLLM does all layers in one call, in which its CPU kernel gives each of them the first layer's weights."""
    return torch.stack([layer.self_attn.k_norm(each) for layer, each in zip(model.layers, keys, strict=True)])


@pytest.fixture(scope="module")
def llm(exported_drafter, plain):
    length = AutoConfig.from_pretrained(exported_drafter).block_size - 1
    speculation = {"method": "dflash", "model": str(exported_drafter), "num_speculative_tokens": length}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "vllm.model_executor.models.qwen3_dflash.DFlashQwen3Model._normalize_context_k", normalise_context_keys
        )
        with engine(TARGET, speculative_config=speculation) as llm:
            yield llm


class Reference:
    """The paper's drafter, with no cache, on the hidden states of transformers' target."""

    def __init__(self, folder):
        self.config = AutoConfig.from_pretrained(folder)
        self.weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
        self.target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
        self.target.model.norm = torch.nn.Identity()  # a tap is never normalised

    def features(self, tokens):
        states = self.target.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        taps = torch.cat([states[1 + layer][0] for layer in self.config.dflash_config["target_layer_ids"]], dim=1)
        return self.norm("hidden_norm", self.linear("fc", taps))

    def logits(self, context, anchor):
        """For the masked slots of the block after `context`."""
        block = [anchor] + [self.config.dflash_config["mask_token_id"]] * (self.config.block_size - 1)
        x = self.target.model.embed_tokens(torch.tensor(block))
        for layer in (f"layers.{index}" for index in range(self.config.num_hidden_layers)):
            x = x + self.attend(f"{layer}.self_attn", context, self.norm(f"{layer}.input_layernorm", x))
            gate, up = (
                self.linear(f"{layer}.mlp.{name}_proj", self.norm(f"{layer}.post_attention_layernorm", x))
                for name in ("gate", "up")
            )
            x = x + self.linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
        return self.target.lm_head(self.norm("norm", x[1:]))

    def attend(self, name, context, block):
        rows = torch.cat([context, block])
        cos, sin = Qwen3RotaryEmbedding(self.config)(rows, torch.arange(len(rows))[None])
        q, k, v = (
            self.linear(f"{name}.{each}_proj", rows).unflatten(1, (-1, self.config.head_dim)).transpose(0, 1)
            for each in "qkv"
        )
        q, k = (
            x * cos + rotate_half(x) * sin for x in (self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k))
        )
        mixed = functional.scaled_dot_product_attention(q[:, len(context) :], k, v, enable_gqa=True)
        return self.linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1))

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config.rms_norm_eps)


@torch.no_grad()
def test_vllm_drafts_what_the_paper_would_and_keeps_the_text(llm, plain, exported_drafter):
    """vLLM refuses a tensor that it does not know. A missing one, or a misread setting, shows only in its drafts."""
    with recording(llm) as runs:
        assert run_backlog(llm, REQUESTS) == plain
    reference = Reference(exported_drafter)
    for run in runs:
        features = reference.features(run.tokens)
        for step in run.steps:
            logits = reference.logits(features[: step.start - 1], run.tokens[step.start - 1])
            drafted = logits.gather(1, torch.tensor(step.draft)[:, None])[:, 0]
            assert drafted.tolist() == pytest.approx(logits.amax(1).tolist(), abs=1e-3)


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="the drafter's weights are random")
def test_drafts_are_kept(llm):
    with counting(llm) as counts:
        run_backlog(llm, REQUESTS)
    assert counts["spec_decode_num_accepted_tokens"] / counts["spec_decode_num_drafts"] > 0.3
