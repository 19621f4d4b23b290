"""Which FlexDraft checkpoints and settings are refused, and in what words."""

import pytest
import torch
from flex import save_flex_drafter
from tiny import save_tiny_model

from foredraft import LLM, FlexDraftSettings, ForedraftError


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"seed": 1}, "has other weights"),
        ({"num_hidden_layers": 4}, "another num_hidden_layers"),
        ({"family": "qwen3"}, "another architecture"),
        ({"hidden_size": 32}, "another hidden_size"),
    ],
)
def test_another_target_is_refused_by_name(deep, flexed, tmp_path, other, words):
    with pytest.raises(ForedraftError, match=words) as refusal:
        LLM(save_tiny_model(tmp_path, **{"num_hidden_layers": 3} | other), method="flexdraft", draft=flexed)
    assert all(str(name) in str(refusal.value) for name in (deep, flexed, tmp_path))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"flex": {"target_layer_ids": [0, 1]}}, "target_layer_ids .* the last 2 of the target's 3"),
        ({"flex": {"target_layer_ids": None}}, "target_layer_ids .* missing"),
        ({"flex": {"anchor_bias_rank": 9}}, r"anchor_bias_mlp.0.weight of shape \[24, 128\]"),
        ({"flex": {"enable_anchor_bias_logits": False}}, "has the tensor anchor_bias_mlp"),
        ({"flex": {"target_layer_ids": [34, 35]}, "num_target_layers": 36}, "num_hidden_layers is 36"),
        ({"num_hidden_layers": 9}, "at most num_target_layers"),
        ({"block_size": 1}, "block_size"),
        ({"foredraft": {"format": 2}}, "format 2.*upgrade"),
        ({"tensors": {"mask_embedding": None}}, "lacks the tensor mask_embedding"),
        ({"tensors": {"layers.1.self_attn.o_proj.weight": None}}, "lacks the tensor layers.1.self_attn.o_proj"),
        ({"tensors": {"layers.0.self_attn.q_norm.weight": torch.ones(16)}}, "has the tensor layers.0.self_attn.q_norm"),
    ],
)
def test_a_checkpoint_that_would_draft_wrongly_is_refused(deep, tmp_path, changes, words):
    with pytest.raises(ForedraftError, match=words):
        LLM(deep, method="flexdraft", draft=save_flex_drafter(tmp_path, deep, **changes))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"overlap": True}, "own layers; drop overlap"),
        ({"draft_threads": 1}, "own layers; drop draft_threads"),
        ({"draft_device": "reference"}, "own layers; drop draft_device"),
        ({"method": "auto", "overlap": True}, "own layers; drop overlap"),
        ({"method": "auto", "draft_device": "reference"}, "own layers"),
        ({"acceptance": "rejection"}, "sampled chain"),
        ({"draft_tokens": 5}, "lower draft_tokens to 4"),
        ({"method": "dflash"}, "FlexDraft drafter, which dflash cannot use"),
        ({"method": "chain"}, "FlexDraft drafter, which chain cannot use"),
        ({"draft": None}, "No drafter is known.*foredraft train"),
    ],
)
def test_settings_that_do_not_go_with_it_are_refused(deep, tmp_path, settings, words):
    with pytest.raises(ForedraftError, match=words):
        LLM(deep, **{"method": "flexdraft", "draft": save_flex_drafter(tmp_path, deep)} | settings)


def test_other_kinds_of_model_are_told_apart(target, trained, tmp_path):
    for draft, words in ((target, "is a whole model"), (trained, "block drafter, which flexdraft cannot use")):
        with pytest.raises(ForedraftError, match=words):
            LLM(target, method="flexdraft", draft=draft)
    with pytest.raises(ForedraftError, match="not a whole model"):
        LLM(save_flex_drafter(tmp_path, target))


@pytest.mark.parametrize(
    "fields", [{"mode": "both"}, {"mode": None}, {"threshold": -1}, {"threshold": "0.1"}, {"threshold": float("nan")}]
)
def test_bad_settings_are_named(fields):
    with pytest.raises(ForedraftError, match=next(iter(fields))):
        FlexDraftSettings(**fields)
