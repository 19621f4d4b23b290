"""Random FlexDraft drafters in the authors' layout, and the paper's draft written out on transformers' own layers."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import rotate_half


def save_flex_drafter(folder, target, *, layers=2, seed=0, key="flexdraft_config", tensors=None, flex=None, **config):
    """With the frozen layers' tensors that the authors store too. `tensors` adds some, or with None removes them."""
    theirs, published = load_file(target / "model.safetensors"), json.loads((target / "config.json").read_text())
    depth, hidden, vocabulary = (published[name] for name in ("num_hidden_layers", "hidden_size", "vocab_size"))
    generator, rank = torch.Generator().manual_seed(seed), 24
    shapes = {"mask_embedding": [hidden], "norm.weight": [hidden]}
    shapes |= {"anchor_bias_mlp.0.weight": [rank, 2 * hidden], "anchor_bias_mlp.0.bias": [rank]}
    shapes |= {"anchor_bias_mlp.2.weight": [vocabulary, rank], "anchor_bias_mlp.2.bias": [vocabulary]}
    for index in range(layers):
        prefix = f"model.layers.{depth - layers + index}."
        shapes |= {f"layers.{index}.{n.removeprefix(prefix)}": t.shape for n, t in theirs.items() if prefix in n}
    if published["model_type"] in ("lfm2", "phi3"):  # These name their tensors otherwise, or fuse them.
        keys = hidden * published["num_key_value_heads"] // published["num_attention_heads"]
        own = {f"{part}_proj": [size, hidden] for part, size in zip("qkvo", (hidden, keys, keys, hidden), strict=True)}
        own |= {"q_norm": [16], "k_norm": [16]} if published["model_type"] == "lfm2" else {}
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith("layers.")}
        shapes |= {f"layers.{i}.self_attn.{part}.weight": own[part] for i in range(layers) for part in own}
    weights = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        weights[name] = (1 + 0.3 * noise if "norm" in name else noise / shape[-1] ** (len(shape) / 2 - 0.5)).bfloat16()
    settings = {"target_layer_ids": list(range(depth - layers, depth)), "enable_anchor_bias_logits": True}
    published |= {"architectures": ["DFlashDraftModel"], "num_hidden_layers": layers, "num_target_layers": depth}
    published |= {"block_size": 5, key: settings | {"anchor_bias_rank": rank, "mask_token_id": 256} | (flex or {})}
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(published | config))
    save_file({k: v for k, v in (weights | (tensors or {})).items() if v is not None}, folder / "model.safetensors")
    return folder


class FlexPaper:
    def __init__(self, target, folder):
        self.weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
        self.target = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).requires_grad_(False)
        tuned = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
        self.first = self.target.config.num_hidden_layers - tuned
        self.layers = copy.deepcopy(self.target.model.layers[self.first :])
        for index, layer in enumerate(self.layers):
            own = {name: self.weights[f"layers.{index}.self_attn.{name}"] for name in layer.self_attn.state_dict()}
            layer.self_attn.load_state_dict(own)

    def states(self, context, size):
        """Of the masks but the first, in a branch of `size` after these tokens."""
        model = self.target.model
        cache = model(torch.tensor([context]), use_cache=True).past_key_values
        x = self.weights["mask_embedding"].view(-1, self.target.config.hidden_size)[:size].expand(size, -1)
        cos, sin = model.rotary_emb(x, len(context) + torch.arange(size)[None])
        for index, layer in enumerate(self.layers, self.first):
            attention, clean = layer.self_attn, cache.layers[index]
            q, k, v = (
                getattr(attention, f"{each}_proj")(layer.input_layernorm(x)).view(size, -1, attention.head_dim)
                for each in "qkv"
            )
            if hasattr(attention, "q_norm"):
                q, k = attention.q_norm(q), attention.k_norm(k)
            q, k = q.transpose(0, 1), k.transpose(0, 1)
            if getattr(attention, "use_rope", True):
                q, k = (each * cos + rotate_half(each) * sin for each in (q, k))
            k, v = torch.cat([clean.keys[0], k], 1), torch.cat([clean.values[0], v.transpose(0, 1)], 1)
            mixed = functional.scaled_dot_product_attention(q, k, v, scale=attention.scaling, enable_gqa=True)
            scale = getattr(layer, "residual_multiplier", 1)
            x = x + scale * attention.o_proj(mixed.transpose(0, 1).flatten(1))
            x = x + scale * layer.mlp(layer.post_attention_layernorm(x))
        return model.norm(x[1:]) / getattr(model.config, "logits_scaling", 1)

    def logits(self, tokens, size, guide=None):
        """For the drafts after `tokens`, the last of which is the bonus and by default their guide."""
        states, head = self.states(tokens[:-1], size), self.target.lm_head
        if "anchor_bias_mlp.0.weight" not in self.weights:
            return head(states)
        mix, correct = ([self.weights[f"anchor_bias_mlp.{n}.{kind}"] for kind in ("weight", "bias")] for n in (0, 2))
        bonus = self.target.model.embed_tokens(torch.tensor(tokens[-1] if guide is None else guide)).expand_as(states)
        change = functional.linear(functional.silu(functional.linear(torch.cat([bonus, states], 1), *mix)), *correct)
        return head(states) + (head(change) if change.shape == states.shape else change)
