"""Random block drafters in the published layout, and DFlash written out with no cache, on transformers' target."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from engines import engine_of
from padding import pad_like_a_gpu
from safetensors.torch import load_file, save_file
from tiny import VOCAB_SIZE
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding, rotate_half

from foredraft.drafters.block.round import BlockRound

MASK = 256


def save_block_drafter(folder, *, seed=0, tensors=None, second=False, dflash=None, **config) -> Path:
    """For a tiny target of two layers. `tensors` adds some, or with None removes them."""
    hidden, inner, heads, kv_heads, head_dim, layers = 64, 80, 6, 2, 24, 2
    published = {
        "architectures": ["DFlashDraftModel"],
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "model_type": "qwen3",
        "block_size": 6,
        "num_target_layers": 2,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [1, 0]} | (dflash or {}),
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": VOCAB_SIZE,
        "rms_norm_eps": 1e-6,
        "rope_theta": 300.0,
        "rope_scaling": None,
        "attention_bias": False,
        "layer_types": ["full_attention"] * layers,
        "sliding_window": None,
        "use_sliding_window": False,
    }
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [heads * head_dim, hidden],
        **{f"self_attn.{name}_proj": [kv_heads * head_dim, hidden] for name in "kv"},
        "self_attn.o_proj": [hidden, heads * head_dim],
        **{f"self_attn.{name}_norm": [head_dim] for name in "qk"},
        **{f"mlp.{name}_proj": [inner, hidden] for name in ("gate", "up")},
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {"fc": [hidden, 2 * hidden], "hidden_norm": [hidden], "norm": [hidden]}
    shapes |= {f"layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        weights[f"{name}.weight"] = (1 + 0.3 * noise if name.endswith("norm") else noise / shape[1] ** 0.5).bfloat16()
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(published | config))
    save_file({k: v for k, v in (weights | (tensors or {})).items() if v is not None}, folder / "model.safetensors")
    if second:
        save_block_drafter(
            folder / "second", seed=seed + 1, num_target_layers=(published | config)["num_target_layers"]
        )
    return folder


class Paper:
    def __init__(self, target, folder):
        self.config = AutoConfig.from_pretrained(folder)
        self.weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
        self.target = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).requires_grad_(False)
        self.target.model.norm = torch.nn.Identity()  # a tap is never normalised

    def aux_hidden_layers(self, tokens):
        states = self.target.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[1 + layer][0] for layer in self.config.dflash_config["target_layer_ids"]], dim=1)

    def logits(self, aux_hidden_layers, shown):
        """For the masks of the block that begins with the tokens `shown`, given the context's hidden states."""
        context = self.norm("hidden_norm", self.linear("fc", aux_hidden_layers))
        masks = [self.config.dflash_config["mask_token_id"]] * (self.config.block_size - len(shown))
        x = self.target.model.embed_tokens(torch.tensor([*shown, *masks]))
        for layer in (f"layers.{index}" for index in range(self.config.num_hidden_layers)):
            x = x + self.attend(f"{layer}.self_attn", context, self.norm(f"{layer}.input_layernorm", x))
            gate, up = (
                self.linear(f"{layer}.mlp.{name}_proj", self.norm(f"{layer}.post_attention_layernorm", x))
                for name in ("gate", "up")
            )
            x = x + self.linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
        return self.target.lm_head(self.norm("norm", x[len(shown) :]))

    def attend(self, name, context, block, seen=None):
        rows = torch.cat([context, block])
        cos, sin = Qwen3RotaryEmbedding(self.config)(rows, torch.arange(len(rows))[None])
        q, k, v = (
            self.linear(f"{name}.{each}_proj", rows).unflatten(1, (-1, self.config.head_dim)).transpose(0, 1)
            for each in "qkv"
        )
        q, k = (
            x * cos + rotate_half(x) * sin for x in (self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k))
        )
        mixed = functional.scaled_dot_product_attention(q[:, len(context) :], k, v, seen, enable_gqa=True)
        return self.linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1))

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config.rms_norm_eps)


@dataclass
class Block:
    """What became of one block. Nodes are named by their paths, and logits follow the draft vocabulary's order."""

    tokens: list
    shown: tuple
    depth: int
    was_kept: bool
    """Whether FlexDraft's masks ran in the target's pass."""
    logits: np.ndarray | None
    """Of each drafted position, unless a head reads the parents."""
    tree: dict
    """The `accept_prob` and `path_prob` of each node of the request's finished tree."""
    scores: dict = field(default_factory=dict)
    """The logits of each expanded node's children."""
    children: dict = field(default_factory=dict)
    """The tokens that were offered after each, with their probabilities."""

    def logits_after(self, path):
        return self.scores[path] if self.logits is None else self.logits[len(path) - len(self.shown)]


class Recorder:
    """Lists the blocks of each pass from now on, in `first` or in D²SD's `second`. A GPU must run without graphs."""

    def __init__(self, llm):
        self.first, self.second = [], []
        drafter = engine_of(llm).speculation.drafter
        self._read, order, fill = drafter.backend.arrays.read, drafter.order, drafter.fill

        def noting_contexts(batch, *others):
            self._contexts = batch.contexts
            return order(batch, *others)

        drafter.order, drafter.fill = noting_contexts, lambda growth, inputs: self._fill(fill, growth, inputs)

    @property
    def blocks(self):
        return [block for blocks in self.first for block in blocks]

    def _fill(self, fill, growth, inputs):
        start, top_k, add, read = BlockRound.__init__, growth.top_k, growth._add, self._read
        self._trees, self._owners = {}, []

        def started(round_, growth, runner, blocks, filled, **settings):
            self._start(growth, runner, blocks, filled, getattr(inputs.own, "depths", None))
            start(round_, growth, runner, blocks, filled, **settings)

        def ranking(logits, frontier, count, inverse_temperature, vocabulary):
            values = read(logits)
            ids = np.broadcast_to(np.arange(values.shape[1]) if vocabulary is None else read(vocabulary), values.shape)
            for row, block, path in self._nodes(frontier):
                whole = np.full(1 + self._vocabulary.max(), -np.inf, np.float32)
                whole[ids[row]] = values[row]
                block.scores[path] = whole[self._vocabulary]
            return top_k(logits, frontier, count, inverse_temperature, vocabulary)

        def adding(frontier, candidates, *others):
            tokens, probs = read(candidates.tokens).tolist(), read(candidates.probs).tolist()
            for row, block, path in self._nodes(frontier):
                block.children[path] = {t: p for t, p in zip(tokens[row], probs[row], strict=True) if t >= 0}
            add(frontier, candidates, *others)

        growth.top_k, growth._add = ranking, adding
        with mock.patch.object(BlockRound, "__init__", started):
            fill(growth, inputs)
        tree = growth.tree._make(map(read, growth.tree))
        for request, nodes in self._trees.items():
            for node in (tree.parents[request] >= 0).nonzero()[0]:
                path = tree.tokens[request, tree.ancestors[request, node, : tree.depths[request, node]]]
                nodes[tuple(path.tolist())] = tree.accept_probs[request, node], tree.path_probs[request, node]

    def _start(self, growth, runner, blocks, filled, kept):
        read, unread, passes = self._read, growth.sequences.unread, self.second if self._owners else self.first
        self._vocabulary = np.arange(runner.target_vocabulary) if runner.vocabulary is None else read(runner.vocabulary)
        self._owners = []
        fields = (read(each) for each in (blocks.real, blocks.requests, blocks.shown, blocks.depths, filled.positions))
        for real, request, shown, depth, positions in zip(*fields, strict=True):
            if real:
                block = Block(
                    tokens=self._contexts[request].tokens + ([] if unread is None else listed(read(unread)[request])),
                    shown=tuple(listed(shown)),
                    depth=depth,
                    was_kept=kept is not None and read(kept)[request] > 0,
                    logits=None if runner.reads_parents else read(filled.values[0])[positions[sum(shown >= 0) : depth]],
                    tree=self._trees.setdefault(request, {}),
                )
                self._owners.append((request, block))
        passes.append([block for _, block in self._owners])

    def _nodes(self, frontier):
        """A node belongs to the block with the deepest anchor on its path."""
        real, requests, paths = map(self._read, (frontier.real, frontier.requests, frontier.path_tokens))
        for row in real.nonzero()[0]:
            path = tuple(listed(paths[row]))
            above = (b for request, b in self._owners if request == requests[row] and path[: len(b.shown)] == b.shown)
            yield row, max(above, key=lambda block: len(block.shown)), path


def listed(padded):
    return padded[padded >= 0].tolist()


def apply_padding(monkeypatch, settings):
    """Takes "padded" out of a test's settings for an `LLM`, and applies it."""
    if settings.get("padded"):
        pad_like_a_gpu(monkeypatch)
    return {key: value for key, value in settings.items() if key != "padded"}
