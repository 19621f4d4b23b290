"""The drafters that come with a family: Qwen3.5's MTP head, and Gemma 4's assistant."""

import json
from pathlib import Path

import numpy as np
import torch
from eagles import record_nodes, run_ahead
from engines import assert_idle, greedy, outcome
from logits import FP16_CACHE
from safetensors.torch import load_file, save_file
from tiny import VOCAB_SIZE, save_random_model, save_tiny_model, tiny_config
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from foredraft import LLM


def add_mtp_head(target) -> Path:
    """transformers has no such head, so its layer is taken from another random model with one layer of attention."""
    target = Path(target)
    config = json.loads((target / "config.json").read_text())
    sizes = {name: config[name] for name in ("vocab_size", "hidden_size")}
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], **sizes}
    donor = load_file(
        save_tiny_model(target / "donor", config["model_type"], seed=1, **one_layer) / "model.safetensors"
    )
    head = {name.replace("model.", "mtp."): donor[name] for name in donor if name.startswith(("model.l", "model.n"))}
    generator, hidden = torch.Generator().manual_seed(2), config["hidden_size"]
    head["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden, generator=generator) / hidden**0.5
    for part in ("embedding", "hidden"):
        head[f"mtp.pre_fc_norm_{part}.weight"] = 0.2 * torch.randn(hidden, generator=generator)
    save_file(load_file(target / "model.safetensors") | head, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return target


def save_assistant(folder, target, *, clusters=7, chosen=7, vocab_size=VOCAB_SIZE) -> Path:
    """With `clusters=None` it has an ordinary head."""
    theirs = json.loads((Path(target) / "config.json").read_text())
    full_kv_heads = theirs["per_layer_config"]["1"].get("num_key_value_heads")
    text = tiny_config(
        "gemma4_text",
        vocab_size=vocab_size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        num_kv_shared_layers=2,
        use_double_wide_mlp=False,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
        attention_k_eq_v=bool(full_kv_heads),
        num_global_key_value_heads=full_kv_heads,
    )
    head = {"use_ordered_embeddings": True, "num_centroids": clusters, "centroid_intermediate_top_k": chosen}
    config = AutoConfig.for_model(
        "gemma4_assistant", text_config=text, backbone_hidden_size=theirs["hidden_size"], **head if clusters else {}
    )
    path = save_random_model(folder, config, seed=3) / "model.safetensors"
    if clusters:
        ordering = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(4))
        save_file(load_file(path) | {"masked_embedding.token_ordering": ordering}, path, {"format": "pt"})
    return Path(folder)


def unquantise_drafters(monkeypatch):
    for kind in ("mtp", "assistant"):
        monkeypatch.setattr(f"foredraft.drafters.state.{kind}.kind.draft_quantization", lambda backend: None)


def mtp_logits(folder):
    """The head's logits after committed tokens and draft tokens, rebuilt from transformers' layers with no cache."""
    target, donor = (AutoModelForCausalLM.from_pretrained(each) for each in (folder, folder / "donor"))
    weights = load_file(folder / "model.safetensors")

    def norm(part, x):
        weight = 1 + weights[f"mtp.pre_fc_norm_{part}.weight"]
        return functional.rms_norm(x, x.shape[-1:], weight, target.config.rms_norm_eps)

    @torch.no_grad()
    def logits(tokens, path):
        states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for depth in range(len(path) + 1):
            embedded = target.model.embed_tokens(torch.tensor([[*tokens[1:], *path[:depth]]]))
            fused = torch.cat([norm("embedding", embedded), norm("hidden", states)], -1) @ weights["mtp.fc.weight"].T
            states = torch.cat([states, donor.model(inputs_embeds=fused).last_hidden_state[:, -1:]], 1)
        return target.lm_head(states[0, -1]).numpy()

    return logits


def assistant_logits(target_folder, folder):
    """The same from transformers' assistant, called as its assisted generation calls it."""
    target, assistant = map(AutoModelForCausalLM.from_pretrained, (target_folder, folder))

    @torch.no_grad()
    def logits(tokens, path):
        read = target.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
        state, window = read.last_hidden_state[:, -1:], target.config.sliding_window
        shared = dict(read.shared_kv_states)
        # The target's cache would have kept only a window of these.
        shared["sliding_attention"] = tuple(each[:, :, -window:] for each in shared["sliding_attention"])
        for token in (tokens[-1], *path):
            inputs = torch.cat([target.model.embed_tokens(torch.tensor([[token]])), state], -1)
            out = assistant(
                inputs_embeds=inputs, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared
            )
            state = out.last_hidden_state
        return out.logits[0, -1].numpy()

    return logits


def assert_drafts_like(expected, model, ahead=False, **settings):
    """At nodes all over the trees of two requests, on a cold cache and on a warm one."""
    llm = LLM(model, method="tree", draft_tokens=4, **settings)
    nodes = record_nodes(run_ahead(llm) if ahead else llm)
    prompts, params = ["q", "0123456789" * 5], greedy(30, logit_bias=dict.fromkeys(b"ab", 100))
    for _ in ("cold", "warm"):
        results = llm.generate(prompts, params)
    assert_idle(llm)
    assert list(map(outcome, results)) == list(map(outcome, LLM(model, method="plain").generate(prompts, params)))
    assert all(result.stats.accepted for result in results)
    assert max(len(path) for _, path, _ in nodes) > 1
    for tokens, path, logits in nodes[:: len(nodes) // 25]:
        assert np.abs(logits - expected(tokens, path)).max() < FP16_CACHE
