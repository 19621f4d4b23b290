"""Random FlexDraft drafters in the authors' layout, and the paper's draft written out on transformers' own layers."""

import copy
import json
from contextlib import ExitStack
from functools import partial, reduce
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny import LLAMA_LIKE, save_deep_model
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM

from foredraft.drafters.loading.kinds import open_drafter
from foredraft.models.source import ModelSource
from foredraft.train.data.corpus import Sample
from foredraft.train.recipes.flexdraft_replay import replaying_drafter
from foredraft.train.replay import pages_needed, papers_form, replay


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
        if published["model_type"] in LLAMA_LIKE:
            own = {name.removeprefix(prefix): tensor.shape for name, tensor in theirs.items() if prefix in name}
        else:
            own = projector_shapes(load_target(target), depth - layers + index)
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
    if size := published.get("hidden_size_per_layer_input"):
        shapes["mask_per_layer_inputs"] = [layers * size]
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


def save_family_pair(folder, family, **changes):
    """A target and a random drafter in all its layers but the first, or in Gemma 4 in those that share keys."""
    target = save_deep_model(folder / "target", family)
    depth = json.loads((target / "config.json").read_text())["num_hidden_layers"]
    key = "dflash_config" if family == "qwen3" else "flexdraft_config"
    return target, save_flex_drafter(
        folder / "draft", target, layers=2 if family == "gemma4_text" else depth - 1, key=key, **changes
    )


def load_target(folder):
    settings = {"dtype": torch.float32, "attn_implementation": "flex_paper", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **settings).requires_grad_(False)


def attention_with_keys(model, index):
    """A layer's attention, or the earlier one whose keys it shares. It is None in a recurrent layer."""
    attention = getattr(model.model.layers[index], "self_attn", None)
    if not getattr(attention, "is_kv_shared_layer", False):
        return attention
    earlier = (layer.self_attn for layer in model.model.layers[:index])
    return next(each for each in earlier if each.store_full_length_kv and each.layer_type == attention.layer_type)


def projector_views(attention):
    """Where the module keeps each tensor of a drafter's layer, which has Llama's names and fuses nothing."""
    renamed = (("out_proj", "o_proj"), ("layernorm", "norm"))
    views = {reduce(lambda n, pair: n.replace(*pair), renamed, name): t for name, t in attention.state_dict().items()}
    queries = views["o_proj.weight"].shape[1]
    if (fused := views.pop("qkv_proj.weight", None)) is not None:
        parts = fused[:queries], *fused[queries:].chunk(2)
        views |= {f"{each}_proj.weight": part for each, part in zip("qkv", parts, strict=True)}
    if len(both := views["q_proj.weight"]) > queries:
        views["q_proj.weight"], views["gate_proj.weight"] = both.unflatten(0, (-1, 2, attention.head_dim)).unbind(1)
    return {f"self_attn.{name}": view for name, view in views.items()}


def projector_shapes(model, index):
    views = projector_views(attention) if (attention := attention_with_keys(model, index)) else {}
    return {name: (view.flatten(0, 1) if view.ndim == 3 else view).shape for name, view in views.items()}


def attend(module, queries, keys, values, attention_mask, scaling, sliding_window=None, s_aux=None, **_):
    """Causal attention. In a tuned copy, every row stands at the end, after the keys of the `frozen` module's text."""
    places = ends = torch.arange(keys.shape[2])
    if frozen := getattr(module, "frozen", None):
        text, ends = len(places) - module.masks, places[-1:]
        keys, values = (
            torch.cat([theirs[:, :, :text], own[:, :, text:]], 2)
            for theirs, own in zip(frozen.seen, (keys, values), strict=True)
        )
    module.seen, behind = (keys, values), ends[:, None] - places
    keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    scores = (queries @ keys.mT * scaling).masked_fill((behind < 0) | (behind >= (sliding_window or 1e9)), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if s_aux is None else total.logaddexp(s_aux[:, None, None])
    return ((scores - total).exp() @ values).transpose(1, 2), None


AttentionInterface.register("flex_paper", attend)


class FlexPaper:
    """The target runs on a text and a branch at once. Hooks give the branch's rows the drafter's parts."""

    def __init__(self, target, folder):
        self.weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
        self.target, self.tuned = load_target(target), {}
        depth = self.target.config.num_hidden_layers
        self.first = depth - json.loads((folder / "config.json").read_text())["num_hidden_layers"]
        for index in range(self.first, depth):
            if attention := copy.deepcopy(attention_with_keys(self.target, index)):
                for name, view in projector_views(attention).items():
                    view.copy_(self.weights[f"layers.{index - self.first}.{name}"].view_as(view))
                attention.frozen, attention.store_full_length_kv = self.target.model.layers[index].self_attn, False
                self.tuned[index] = attention

    def layer_states(self, tokens):
        """The target's hidden states after each layer, side by side."""
        states = []
        with ExitStack() as hooks:
            for layer in self.target.model.layers:
                hooks.enter_context(layer.register_forward_hook(lambda *call: states.append(call[2][0])))
            self.target(tokens[None])
        return torch.cat(states, 1)

    def states(self, context, size):
        """Of the masks but the first, in a branch of `size` after these tokens."""
        model = self.target.model

        def with_masks(rows, masks):
            return torch.cat([rows[:, :-size], masks.expand(1, size, -1)], 1)

        def embeddings(name):
            return torch.atleast_2d(self.weights[name])[:size]

        def enter(index, layer, args):
            x, *others = args
            if "mask_per_layer_inputs" in self.weights:
                own = embeddings("mask_per_layer_inputs").split(others[0].shape[-1], 1)[index]
                others[0] = with_masks(others[0], own)
            return x if index else with_masks(x, embeddings("mask_embedding")), *others

        def attend_too(tuned, frozen, args, kwargs, result):
            tuned.masks = size
            return with_masks(result[0], tuned(*args, **kwargs)[0][:, -size:]), None

        with ExitStack() as hooks:
            for index, layer in enumerate(model.layers[self.first :]):
                hooks.enter_context(layer.register_forward_pre_hook(partial(enter, index)))
            for each in self.tuned.values():
                hooks.enter_context(each.frozen.register_forward_hook(partial(attend_too, each), with_kwargs=True))
            states = model(torch.tensor([[*context, *[0] * size]]), use_cache=False).last_hidden_state
        scale = getattr(model.config, "output_multiplier", 1) / getattr(model.config, "logits_scaling", 1)
        return states[0, 1 - size :] * scale

    def logits(self, tokens, size, guide=None):
        """For the drafts after `tokens`, the last of which is the bonus and by default their guide."""
        states, head = self.states(tokens[:-1], size), self.target.lm_head
        if "anchor_bias_mlp.0.weight" not in self.weights:
            return head(states)
        mix, correct = ([self.weights[f"anchor_bias_mlp.{n}.{kind}"] for kind in ("weight", "bias")] for n in (0, 2))
        bonus = self.target.model.embed_tokens.weight[tokens[-1] if guide is None else guide].expand_as(states)
        change = functional.linear(functional.silu(functional.linear(torch.cat([bonus, states], 1), *mix)), *correct)
        return head(states) + (head(change) if change.shape == states.shape else change)


def assert_a_replay_has_the_papers_states(folder, family, backend):
    """Two replies of unequal length are replayed together, to a drafter in 8 bits if the back end quantises."""
    model, draft = save_family_pair(folder, family)
    paper, source, target = FlexPaper(model, draft), open_drafter(draft), ModelSource(model)
    texts, layers = [torch.arange(40, 63), torch.arange(90, 96)], source.config.input_layers(target.config)
    samples = [
        Sample(number, text, start, paper.layer_states(text[:-1]).unflatten(1, (-1, 64))[:, layers].flatten(1))
        for number, (text, start) in enumerate(zip(texts, (19, 3), strict=True))
    ]
    method, pages, errors = papers_form("flexdraft", 3), pages_needed(30), []
    drafter = replaying_drafter(source, target, method, backend, pages)
    mask_states = drafter.runner.mask_states

    def checked(growth, blocks, charges):
        states = mask_states(growth, blocks, charges=charges)
        for own, length in zip(states, growth.sequences.lengths.tolist(), strict=True):
            expected = paper.states(texts[length < 19][: length - 1].tolist(), 3)
            errors.append((torch.as_tensor(own).cpu() - expected).norm() / expected.norm())
        return states

    drafter.runner.mask_states = checked
    replay(drafter, method, samples, backend, pages)
    assert len(errors) == 5
    assert max(errors) < (0.05 if backend.quantizes else 0.003)
