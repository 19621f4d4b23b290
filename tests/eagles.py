"""Random EAGLE-3 drafters in each published layout, and the drafter written out with no cache."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from engines import engine_of
from gguf_files import write
from safetensors.numpy import load_file, save_file
from tiny import VOCAB_SIZE
from torch.nn import functional
from transformers import AutoModelForCausalLM

from foredraft.engine.step import Engine

DEPTH = 10
"""The number of layers in the target that `LAYOUTS` are made for."""
HEADS, KV_HEADS, HEAD_DIM, INNER, THETA, EPS = 2, 1, 32, 96, 300.0, 1e-5
DRAFT_VOCAB = np.arange(1, 256, 8)
_LAYER = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "hidden_act": "silu",
    "vocab_size": VOCAB_SIZE,
    "rms_norm_eps": EPS,
    "rope_theta": THETA,
    "max_position_embeddings": 64,
}
_IDS = "eagle_aux_hidden_state_layer_ids"


def _flat(architecture, **fields):
    return _LAYER | {"architectures": [architecture], "draft_vocab_size": len(DRAFT_VOCAB)} | fields


def _speculators(family="llama", **fields):
    layer = _LAYER | {"model_type": family}
    own = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3", "transformer_layer_config": layer}
    return own | {"draft_vocab_size": len(DRAFT_VOCAB)} | fields


# Each config.json, with the indices of transformers' `hidden_states` that its authors' code reads.
LAYOUTS = {
    "original": (_flat("LlamaForCausalLM"), [2, 5, 7]),
    "narrow original": (_flat("LlamaForCausalLM", hidden_size=32, head_dim=16, target_hidden_size=64), [2, 5, 7]),
    "angelslim": (_flat("Eagle3LlamaForCausalLM"), [2, 5, 7]),
    "angelslim norm_output": (_flat("Eagle3LlamaForCausalLM", fc_norm=True, norm_output=True), [2, 5, 7]),
    "specforge": (_flat("LlamaForCausalLMEagle3", eagle_config={_IDS: [0, 3, 8]}), [1, 4, 9]),
    "specforge 3.1": (_flat("LlamaForCausalLMEagle3", fc_norm=True, norm_output=True), [2, 5, 7]),
    "specforge bare head": (_flat("LlamaForCausalLMEagle3", norm_output=False), [2, 5, 7]),
    "speculators": (_speculators(norm_before_residual=True, norm_before_fc=True, **{_IDS: [1, 4, 8]}), [1, 4, 8]),
    "speculators 3.1": (_speculators("qwen3", norm_before_residual=False, fc_norm=True, norm_output=True), [2, 5, 7]),
    "deepspec": (
        _LAYER
        | {"architectures": ["Qwen3Eagle3Model"], "model_type": "qwen3"}
        | {"target_layer_ids": [0, 2, 4, 6, 8], "num_target_layers": DEPTH},
        [1, 3, 5, 7, 9],
    ),
}


def random_tensors(config, states):
    """NumPy never changes the stream of `RandomState`, so stored logits stay valid."""
    layer = config.get("transformer_layer_config", config)
    hidden, head_dim, head = layer["hidden_size"], layer["head_dim"], config.get("draft_vocab_size", VOCAB_SIZE)
    width = config.get("target_hidden_size", hidden)
    in_layer = {
        **{name: [hidden] for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")},
        **{f"self_attn.{name}_norm": [head_dim] for name in "qk" if layer["model_type"] == "qwen3"},
        **{f"self_attn.{name}_proj": [KV_HEADS * head_dim, 2 * hidden] for name in "kv"},
        "self_attn.q_proj": [HEADS * head_dim, 2 * hidden],
        "self_attn.o_proj": [hidden, HEADS * head_dim],
        **{f"mlp.{name}_proj": [INNER, hidden] for name in ("gate", "up")},
        "mlp.down_proj": [hidden, INNER],
    }
    prefix = "midlayer" if "Llama" in config["architectures"][0] else "layers.0"
    shapes = {f"{prefix}.{name}": shape for name, shape in in_layer.items()}
    shapes |= {"fc": [hidden, states * width], "norm": [hidden], "lm_head": [head, hidden]}
    shapes |= {"embed_tokens": [VOCAB_SIZE, hidden]}
    shapes |= {f"fc_norm.{index}": [width] for index in range(states) if config.get("fc_norm")}
    shapes |= {"input_norm": [states * width]} if config.get("norm_before_fc") else {}
    random, tensors = np.random.RandomState(0), {}
    for name, shape in shapes.items():
        noise = random.randn(*shape)
        tensors[f"{name}.weight"] = np.float32(1 + 0.3 * noise if len(shape) == 1 else 1.5 * noise / shape[1] ** 0.5)
    if head < VOCAB_SIZE:
        tensors |= {"d2t": DRAFT_VOCAB - np.arange(head), "t2d": np.isin(range(VOCAB_SIZE), DRAFT_VOCAB)}
    return tensors


def save_eagle_drafter(folder, layout="original", *, states=None, tensors=None, **fields) -> Path:
    """`fields` override config.json. `tensors` adds some, or with None removes them."""
    config, indices = LAYOUTS[layout]
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | fields))
    weights = random_tensors(config, states or len(indices)) | (tensors or {})
    save_file({name: each for name, each in weights.items() if each is not None}, folder / "model.safetensors")
    return folder


def save_shallow_eagle(folder, depth=2) -> Path:
    """For a tiny target of `depth` layers, with which it shares the embedding and the head."""
    shared = {"embed_tokens.weight": None, "lm_head.weight": None}
    return save_eagle_drafter(
        folder, "deepspec", states=2, tensors=shared, target_layer_ids=[0, 1], num_target_layers=depth
    )


def save_eagle_gguf(path, layout, kind="F32", *, metadata=None, tensors=None) -> Path:
    """The same weights as llama.cpp's converter writes them: q and k are permuted, and d2t holds ids."""
    config, indices = LAYOUTS[layout]
    layer, kind = config.get("transformer_layer_config", config), gguf.GGMLQuantizationType[kind]
    fields = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": layer["hidden_size"],
        "feed_forward_length": INNER,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": EPS,
        "rope.freq_base": THETA,
        "vocab_size": VOCAB_SIZE,
        "target_layers": indices,
        "target_hidden_size": 64,
        **{name: config.get(name, False) for name in ("norm_before_residual", "norm_before_fc")},
    } | (metadata or {})
    usual, converted = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), {"d2t": DRAFT_VOCAB}
    special = {"fc": "fc", "input_norm": "enc.output_norm", "layers.0.hidden_norm": "blk.0.attn_norm_2"}
    for name, array in random_tensors(config, len(indices)).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            array = array.reshape(-1, 2, layer["head_dim"] // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        if name.endswith(".weight"):
            name = name.removesuffix(".weight").replace("midlayer", "layers.0")
            name = special.get(name) or usual.get_name(name) or usual.get_name(f"model.{name}")
            converted[f"{name}.weight"] = (gguf.quantize(array, kind), kind) if array.ndim == 2 else array
    fields = {"general.architecture": "eagle3"} | {f"eagle3.{key}": value for key, value in fields.items()}
    return write(path, fields, converted | (tensors or {}))


class Paper:
    """EAGLE-3 without its optional norms, on the hidden states of transformers' target."""

    def __init__(self, target, folder, indices, window=None):
        self.target = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).requires_grad_(False)
        self.target.model.norm = torch.nn.Identity()  # The last layer's output is read before the final norm.
        self.indices, self.window = indices, window
        self.weights = {"embed_tokens": self.target.model.embed_tokens.weight, "lm_head": self.target.lm_head.weight}
        for name, array in load_file(folder / "model.safetensors").items():
            name = name.removeprefix("midlayer.").removeprefix("layers.0.").removesuffix(".weight")
            self.weights[name] = torch.from_numpy(array)

    def logits(self, tokens, path):
        """[draft vocabulary], after the committed `tokens` and the draft tokens in `path`."""
        states = self.target.model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        g = self.linear("fc", torch.cat([states[index][0] for index in self.indices], 1))
        for depth in range(len(path) + 1):
            embedded = self.weights["embed_tokens"][[*tokens[1:], *path[:depth]]]
            r = g[-1] + self.attend(torch.cat([self.norm("input_layernorm", embedded), self.norm("hidden_norm", g)], 1))
            gate, up = (self.linear(f"mlp.{x}_proj", self.norm("post_attention_layernorm", r)) for x in ("gate", "up"))
            g = torch.cat([g, (r + self.linear("mlp.down_proj", functional.silu(gate) * up))[None]])
        return self.linear("lm_head", self.norm("norm", g[-1])).numpy()

    def attend(self, x):
        """For the last row, which sees them all, or those in the window."""
        x = x[-self.window :] if self.window else x
        q, k, v = (self.linear(f"self_attn.{n}_proj", x).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1) for n in "qkv")
        if "self_attn.q_norm" in self.weights:
            q, k = self.norm("self_attn.q_norm", q), self.norm("self_attn.k_norm", k)
        turns = torch.exp(1j * torch.outer(torch.arange(len(x)), THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)))
        q, k = (torch.view_as_real(torch.complex(*each.chunk(2, -1)) * turns).flatten(2) for each in (q, k))
        mixed = functional.scaled_dot_product_attention(q[:, -1:], k, v, enable_gqa=True)
        return self.linear("self_attn.o_proj", mixed.flatten())

    def linear(self, name, x):
        return x @ self.weights[name].T

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], EPS)


def drafter_of(llm):
    return engine_of(llm).speculation.drafter


def run_ahead(llm):
    """Have the host queue each step before it reads the last, as on a GPU. Lookup would prevent that."""
    engine, drafter_of(llm)._lookup = engine_of(llm), None
    llm._runtime.driver._engine = Engine(engine.target, engine.scheduler, engine.speculation, runs_ahead=True)
    return llm


def record_nodes(llm, *, whole=False):
    """Each node that the drafter runs from now on, as (committed tokens, draft tokens, logits in the tokens' order).

    With `whole`, every token has a logit, which is -inf if it was not computed. A GPU must run without graphs.
    """
    drafter, nodes, contexts = drafter_of(llm), [], []
    order, fill, read = drafter.order, drafter.fill, drafter.backend.arrays.read

    def noting_contexts(batch, *others):
        contexts[:] = batch.contexts
        return order(batch, *others)

    def recording(growth, inputs):
        top_k, sequences = growth.top_k, growth.sequences

        def recorded(logits, frontier, count, inverse_temperature, vocabulary):
            values, requests = read(logits), read(frontier.requests)
            ids = np.broadcast_to(np.arange(values.shape[1]) if vocabulary is None else read(vocabulary), values.shape)
            paths = read(growth.tree.path_tokens(growth.xp, frontier.requests, frontier.nodes))
            unread = np.zeros((sequences.count, 0), int) if sequences.unread is None else read(sequences.unread)
            for row in read(frontier.real).nonzero()[0]:
                added, path = (each[each >= 0].tolist() for each in (unread[requests[row]], paths[row]))
                spread, listed = np.full(drafter.model.vocab_size, -np.inf, np.float32), ids[row] >= 0
                spread[ids[row, listed]] = values[row, listed]
                kept = spread if whole else spread[np.sort(ids[row, listed])]
                nodes.append((contexts[requests[row]].tokens + added, tuple(path), kept))
            return top_k(logits, frontier, count, inverse_temperature, vocabulary)

        growth.top_k = recorded
        fill(growth, inputs)

    drafter.order, drafter.fill = noting_contexts, recording
    return nodes


def stored_case(layout):
    """The inputs of eagle_logits.json: committed tokens, the hidden states before the last one, and draft tokens."""
    random = np.random.RandomState(1)
    tokens, path = random.randint(256, size=20).tolist(), random.randint(256, size=2).tolist()
    return tokens, np.float32(2 * random.randn(19, len(LAYOUTS[layout][1]) * 64)), path
