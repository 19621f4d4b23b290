"""Random DSpark, DFlash2 and DFlash drafters in each trainer's layout and in GGUF, and what each should compute."""

import json
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from blocks import MASK, Paper, save_block_drafter
from gguf_files import tokenizer_metadata, write
from safetensors.torch import load_file, save_file
from tiny import VOCAB_SIZE
from torch.nn import functional
from transformers import AutoModelForCausalLM, MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

HIDDEN, RANK, WINDOW, TAPS, GROUP, TOP_K = 64, 32, 19, 3, 16, 12
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW, "use_sliding_window": True}
MARKOV = {"markov_rank": RANK, "markov_head_type": "vanilla", "enable_confidence_head": True}
DFLASH2 = {"conv_kernel_size": TAPS, "conv_group_size": GROUP, "selector_rank": RANK, "selector_top_k": TOP_K}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 4.0, "beta_slow": 0.5}
LIKE_GPT_OSS = {"attention_bias": True, "rope_scaling": YARN, "max_position_embeddings": 512}
SCALES = {"input_embedding_scale": 2.5, "output_multiplier": 0.6, "final_logit_softcapping": 4.0}


@dataclass(frozen=True)
class Layout:
    """`trainer` and `settings` make the config.json. The other fields tell the oracle what that config means."""

    trainer: str
    settings: dict = field(default_factory=dict)
    shifted: bool = False
    causal: tuple = (False, False)

    @property
    def depth(self):
        return 5 + self.shifted


LAYOUTS = {
    "deepspec-dspark": Layout("deepspec", MARKOV | {"confidence_head_with_markov": True}, shifted=True),
    "deepspec-dflash": Layout("deepspec", {"markov_rank": 0}, shifted=True),
    "specforge-dspark": Layout("dflash", MARKOV | {"projector_type": "dspark"}, shifted=True),
    "speculators-dflash": Layout("speculators", SLIDING | {"speculators_model_type": "dflash"}, causal=(True, False)),
    "speculators-dspark": Layout(
        "speculators",
        MARKOV | SLIDING | {"speculators_model_type": "dspark", "sliding_window_non_causal": True},
    ),
    "speculators-dflash2": Layout("speculators", DFLASH2 | {"speculators_model_type": "dflash2"}),
    "dflash2": Layout("dflash", DFLASH2 | SCALES | SLIDING, causal=(True, False)),
    "biases-and-yarn": Layout("dflash", LIKE_GPT_OSS),
    "causal-head": Layout("dflash", {"causal_head": True}, causal=(True, True)),
}


def save_layout(folder, layout):
    """The drafter goes in `folder`, and the plain DFlash drafter with the same layers in `folder`/plain."""
    plain = save_block_drafter(folder / "plain", **(LIKE_GPT_OSS if layout.settings == LIKE_GPT_OSS else {}))
    layers = json.loads((plain / "config.json").read_text())
    layers |= {key: value for key, value in layout.settings.items() if key in SLIDING}
    own, dflash = (
        {key: value for key, value in layout.settings.items() if key not in SLIDING | LIKE_GPT_OSS},
        layers.pop("dflash_config"),
    )
    if layout.trainer == "dflash":
        name = "DSpark" if "markov_rank" in own else "DFlash2" if "selector_rank" in own else "DFlash"
        config = layers | {"architectures": [f"{name}DraftModel"], "dflash_config": dflash | own}
    elif layout.trainer == "deepspec":
        config = layers | dflash | own | {"architectures": ["Qwen3DSparkModel"]}
    else:
        sizes = {key: value for key, value in layers.items() if key not in ("block_size", "num_target_layers")}
        config = own | {"transformer_layer_config": sizes, "block_size": 6, "mask_token_id": MASK}
        config |= {"aux_hidden_state_layer_ids": [2, 1], "draft_vocab_size": 130, "architectures": ["Speculator"]}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(load_file(plain / "model.safetensors") | extra_tensors(layout), folder / "model.safetensors")
    return folder


def extra_tensors(layout, hidden=HIDDEN, gain=1.0):
    settings, shapes, reduced = layout.settings, {}, layout.trainer == "speculators"
    outputs = 130 if reduced else VOCAB_SIZE
    if layout.trainer != "dflash":
        shapes |= {"embed_tokens.weight": [VOCAB_SIZE, hidden], "lm_head.weight": [outputs, hidden]}
    if settings.get("markov_rank"):
        shapes |= {"markov_head.markov_w1.weight": [VOCAB_SIZE, RANK], "markov_head.markov_w2.weight": [outputs, RANK]}
        inputs = hidden + RANK * settings.get("confidence_head_with_markov", False)
        shapes |= {"confidence_head.proj.weight": [1, inputs], "confidence_head.proj.bias": [1]}
    if "selector_rank" in settings:
        shapes |= {f"candidate_selector.{name}_codebook": [VOCAB_SIZE, RANK] for name in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = [RANK, hidden]
    for name in (f"layers.{index}.{part}_conv" for index in (0, 1) for part in ("attention", "mlp")):
        if "conv_kernel_size" in settings:
            shapes[f"{name}.base_kernel"] = [2, TAPS, hidden]
            shapes[f"{name}.kernel_projection.weight"] = [2 * TAPS * hidden // GROUP, hidden]
    if settings.get("attention_bias"):
        sizes = {"q": 6 * 24, "k": 2 * 24, "v": 2 * 24, "o": hidden}
        shapes |= {f"layers.{index}.self_attn.{each}_proj.bias": [sizes[each]] for index in (0, 1) for each in sizes}
    generator = torch.Generator().manual_seed(1)
    tensors = {
        name: (gain * (0.1 if "proj" in name else 0.5) * torch.randn(shape, generator=generator)).bfloat16()
        for name, shape in shapes.items()
    }
    return tensors | ({"d2t": torch.arange(130), "t2d": torch.arange(VOCAB_SIZE) % 2 == 0} if reduced else {})


_GGUF_NAMES = {
    "hidden_norm": "enc.output_norm",
    "fc": "fc",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection": "selector_hidden",
    **{
        f"layers.{index}.{ours}_conv.{part}": f"blk.{index}.{theirs}_conv_{short}"
        for index in (0, 1)
        for ours, theirs in (("attention", "attn"), ("mlp", "ffn"))
        for part, short in (("base_kernel", "base"), ("kernel_projection", "proj"))
    },
}
_GGUF_KEYS = {
    **{key: key for key in DFLASH2},
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "sliding_window": "attention.sliding_window",
}


def convert_layout(folder, layout, target, kind="F32", metadata=None):
    """The drafter that `save_layout` wrote, as llama.cpp's converter lays it out."""
    fields = {
        "block_count": 2,
        "context_length": 512,
        "embedding_length": HIDDEN,
        "feed_forward_length": 80,
        "attention.head_count": 6,
        "attention.head_count_kv": 2,
        "attention.key_length": 24,
        "attention.value_length": 24,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 300.0,
        "block_size": 6,
        "target_layers": [2, 1],
        "sample_from_anchor": None if layout.trainer == "dflash" else layout.shifted,  # Early files lack this key.
        "attention.causal": layout.causal[0] if len(set(layout.causal)) == 1 else None,
        "attention.sliding_window_pattern": [True, False] if "sliding_window" in layout.settings else None,
        **{key: layout.settings.get(name) for name, key in _GGUF_KEYS.items()},
    }
    if "rope_scaling" in layout.settings:
        keys = ("type", "factor", "original_context_length", "yarn_beta_fast", "yarn_beta_slow")
        fields |= {f"rope.scaling.{key}": value for key, value in zip(keys, YARN.values(), strict=True)}
    names, kind, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2), gguf.GGMLQuantizationType[kind], {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name == "d2t":
            tensors[name] = (torch.arange(len(tensor)) + tensor).numpy()
        elif name != "t2d":
            stem, array = name.removesuffix(".weight").removesuffix(".bias"), tensor.float().numpy()
            renamed = _GGUF_NAMES.get(stem) or names.get_name(stem if stem == "lm_head" else f"model.{stem}")
            quantizable = array.ndim == 2 and array.shape[1] % 32 == 0
            tensors[renamed + name.removeprefix(stem)] = (gguf.quantize(array, kind), kind) if quantizable else array
    fields = {f"dflash.{key}": value for key, value in fields.items()} | tokenizer_metadata(target, VOCAB_SIZE)
    fields |= {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": MASK}
    return write(folder / "drafter.gguf", fields | (metadata or {}), tensors)


class Oracle(Paper):
    """Each successor of DFlash, written out with no cache."""

    def __init__(self, target, folder, layout):
        super().__init__(target, folder / "plain")
        self.weights |= {name: tensor.float() for name, tensor in extra_tensors(layout).items()}
        self.weights.setdefault("embed_tokens.weight", self.target.model.embed_tokens.weight)
        self.weights.setdefault("lm_head.weight", self.target.lm_head.weight)
        self.layout, self.settings = layout, layout.settings
        self.vocabulary = torch.arange(0, VOCAB_SIZE, 2 if layout.trainer == "speculators" else 1)

    def hidden(self, tokens, shown=()):
        """[depth, hidden]: row k predicts draft token k after `tokens`. The `shown` tokens replace the first masks."""
        context = self.norm("hidden_norm", self.linear("fc", self.aux_hidden_layers(tokens)[:-1]))
        block = [tokens[-1], *shown, *[MASK] * (5 - len(shown))]
        x = self.weights["embed_tokens.weight"][block] * self.settings.get("input_embedding_scale", 1)
        behind = torch.arange(len(context), len(context) + 6)[:, None] - torch.arange(len(context) + 6)
        for index, layer in enumerate(("layers.0", "layers.1")):
            window = WINDOW if index == 0 and "sliding_window" in self.settings else 1000
            seen = (behind < window) & (behind >= (0 if self.layout.causal[index] else -6))
            normed = self.norm(f"{layer}.input_layernorm", x)
            mixed = self.attend(
                f"{layer}.self_attn", context, self.convolve(f"{layer}.attention", normed, normed, 0), seen
            )
            x = x + self.convolve(f"{layer}.attention", normed, mixed, 1)
            normed = self.norm(f"{layer}.post_attention_layernorm", x)
            inputs = self.convolve(f"{layer}.mlp", normed, normed, 0)
            gate, up = (self.linear(f"{layer}.mlp.{name}_proj", inputs) for name in ("gate", "up"))
            inner = self.linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
            x = x + self.convolve(f"{layer}.mlp", normed, inner, 1)
        return self.norm("norm", x)[-self.layout.depth :]

    def convolve(self, name, normed, x, side):
        if "conv_kernel_size" not in self.settings:
            return x
        offsets = self.linear(f"{name}_conv.kernel_projection", normed).view(6, 2, TAPS, -1)[:, side]
        kernels = self.weights[f"{name}_conv.base_kernel"][side] + offsets.repeat_interleave(GROUP, 2)
        return sum(kernels[:, tap] * functional.pad(x, (0, 0, tap, 0))[:6] for tap in range(TAPS))

    def scores(self, hidden, previous):
        """[draft vocabulary]: the logits of one position, after the token `previous`."""
        logits = self.linear("lm_head", hidden) * self.settings.get("output_multiplier", 1)
        if cap := self.settings.get("final_logit_softcapping"):
            logits = cap * torch.tanh(logits / cap)
        if self.settings.get("markov_rank"):
            return logits + self.linear("markov_head.markov_w2", self.weights["markov_head.markov_w1.weight"][previous])
        if "selector_rank" not in self.settings:
            return logits
        before, after = (self.weights[f"candidate_selector.{name}_codebook"] for name in ("predecessor", "successor"))
        gains = after[self.vocabulary] @ (
            before[previous] * self.linear("candidate_selector.hidden_projection", hidden)
        )
        return torch.where(logits >= logits.topk(TOP_K).values[-1], logits + gains, -torch.inf)

    def confidence(self, hidden, previous):
        if self.settings.get("confidence_head_with_markov"):
            hidden = torch.cat([hidden, self.weights["markov_head.markov_w1.weight"][previous]])
        return self.linear("confidence_head.proj", hidden).sigmoid().item()


class MuseOracle:
    """transformers' drafter for Muse Glimmer, which saves itself in `folder`."""

    def __init__(self, target, folder):
        sizes = {"hidden_size": HIDDEN, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 24}
        sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "sliding_window": WINDOW}
        config = MuseGlimmerAssistantConfig(block_size=6, mask_token_id=MASK, target_layer_ids=[0], **sizes)
        torch.manual_seed(0)
        self.model = MuseGlimmerAssistantModel(config).requires_grad_(False)
        for weight in self.model.parameters():
            weight.normal_(*((1, 0.3) if weight.ndim == 1 else (0, weight.shape[1] ** -0.5)))
        self.model.save_pretrained(folder)
        self.target = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).requires_grad_(False)

    def hidden(self, tokens, shown):
        states = self.target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[1]
        block = self.target.get_input_embeddings().weight[[tokens[-1], *[MASK] * 5]]
        behind = torch.arange(len(tokens) - 1, len(tokens) + 5)[:, None] - torch.arange(len(tokens) + 5)
        masks = {"sliding_attention": (behind.abs() <= WINDOW)[None, None]}
        return self.model(block[None], states, masks).last_hidden_state[0, 1:]

    def scores(self, hidden, previous):
        return self.target.lm_head(hidden)


def whole_blocks(passes, depth):
    return [block for blocks in passes for block in blocks if block.depth == depth and block.children]


def score_errors(oracle, blocks):
    """The largest error of each node's scores. A near tie for the last of a selector's candidates may go either way."""
    errors = []
    for block in blocks[:: max(1, len(blocks) // 12)]:
        hidden = oracle.hidden(block.tokens, shown=block.shown)
        for path in block.children:
            scores = block.logits_after(path)
            expected = oracle.scores(hidden[len(path)], (*block.tokens, *path)[-1]).numpy()
            both = np.isfinite(scores) & np.isfinite(expected)
            assert np.isfinite(scores).sum() == np.isfinite(expected).sum()
            errors.append(np.abs(scores[both] - expected[both]).max() / expected[both].std())
    return np.array(errors)
