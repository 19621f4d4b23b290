"""Which block drafters are let in, and what is said of the others."""

import json
import shutil

import pytest
import torch
from blocks import save_block_drafter
from engines import greedy
from tiny import save_tiny_model

from foredraft import LLM, D2SDSettings, DFlashSettings, ForedraftError
from foredraft.drafters.block.dflash.config import default_aux_hidden_layers
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.drafters.loading.trainable import BUNDLED


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy", ignore=shutil.ignore_patterns("work"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_window in the model's config is missing"),
        ({"layer_types": None, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}, "at least b"),
        ({"dflash": {"causal_head": "yes"}}, "causal_head"),
        ({"dflash": {"output_multiplier": 0}}, "output_multiplier"),
        ({"dflash": {"markov_rank": 8, "markov_head_type": "rnn"}}, "markov_head_type = 'rnn'"),
        ({"dflash": {"markov_rank": 8}}, "lacks the tensor markov_head.markov_w1"),
        ({"dflash": {"projector_type": "domino"}}, "domino"),
        ({"dflash": {"conv_kernel_size": 2, "conv_group_size": 48}}, "conv_group_size"),
        ({"speculators_model_type": "dflash3"}, "dflash3"),
        ({"dflash": {"use_swa": True}}, "use_swa"),
        ({"dflash": {"attention_sink_bias": True}}, "attention_sink_bias"),
        ({"dflash": {"attention_mode": "mla"}}, "attention_mode = 'mla'"),
        ({"dflash": {"target_kv_position_mode": "derope_reproject"}}, "target_kv_position_mode"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"aux_hidden_state_layer_ids": [1, 2]}, "aux_hidden_state_layer_ids"),
        ({"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ({"tensors": {"markov_head.weight": torch.ones(2)}}, "markov_head.weight"),
        ({"tensors": {"layers.1.self_attn.k_norm.weight": None}}, "lacks the tensor layers.1.self_attn.k_norm"),
        ({"tensors": {"fc.weight": torch.ones(64, 64)}}, "fc.weight of shape"),
        ({"draft_vocab_size": 3, "tensors": {"d2t": torch.zeros(3).long()}}, "lacks the tensor lm_head"),
        ({"draft_vocab_size": 3, "tensors": {"lm_head.weight": torch.ones(3, 64)}}, "lacks the tensor d2t"),
        ({"draft_vocab_size": 1, "tensors": {"lm_head.weight": torch.ones(1, 64), "d2t": torch.tensor([259])}}, "d2t"),
        ({"dflash": {"mask_token_id": None}}, "mask_token_id"),
        ({"dflash": {"mask_token_id": 300}, "vocab_size": 400}, "mask_token_id"),
        ({"dflash": {"target_layer_ids": [0, 2]}}, "target_layer_ids"),
        ({"dflash_config": []}, "mask_token_id"),
        ({"block_size": "6"}, "block_size"),
        ({"num_target_layers": 3}, "num_hidden_layers is 3"),
        ({"foredraft": {"format": 2}}, "format 2.*upgrade"),
        ({"foredraft": {"format": 1}}, "foredraft.target.name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_variant_or_a_fault_is_refused_by_name(target, tmp_path, change, named):
    with pytest.raises(ForedraftError, match=named):
        LLM(target, method="dflash", draft=save_block_drafter(tmp_path, **change))


@pytest.mark.parametrize(
    ("name", "content"), [("mask_embedding.pt", "pickle"), ("shortlist.json", '{"tokens": [999]}')]
)
def test_a_stray_file_is_refused_by_name(target, copy, name, content):
    (copy / name).write_text(content)
    with pytest.raises(ForedraftError, match=name):
        LLM(target, draft=copy)


def test_settings_are_found_where_other_trainers_put_them(tmp_path):
    folder = save_block_drafter(
        tmp_path, block_size=None, num_target_layers=36, dflash={"block_size": 9, "target_layer_ids": None}
    )
    assert (open_drafter(folder).config.block_size, open_drafter(folder).config.aux_hidden_layers) == (9, (1, 33))
    assert default_aux_hidden_layers(36, 5) == [1, 9, 17, 25, 33]
    assert default_aux_hidden_layers(30, 3) == [1, 14, 27]
    assert default_aux_hidden_layers(30, 1) == [15]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"hidden_size": 32}, "hidden_size"),
        ({"num_hidden_layers": 3}, "num_hidden_layers"),
        ({"family": "qwen2"}, "architecture"),
    ],
)
def test_a_target_of_another_shape_is_refused(trained, tmp_path, other, named):
    with pytest.raises(ForedraftError, match=f"was made for .* another {named}"):
        LLM(save_tiny_model(tmp_path, **other), draft=trained)


def test_a_target_with_another_tokenizer_is_refused(trained, tmp_path):
    def swap(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]

    edit(save_tiny_model(tmp_path) / "tokenizer.json", swap)
    with pytest.raises(ForedraftError, match="another tokenizer"):
        LLM(tmp_path, method="dflash", draft=trained)


def test_a_fine_tune_gets_a_warning_and_a_copy_none(trained, tmp_path, caplog):
    LLM(save_tiny_model(tmp_path / "same", dtype="bfloat16"), method="d2sd", draft=trained)
    assert not caplog.records
    assert LLM(save_tiny_model(tmp_path / "tuned", seed=5), method="d2sd", draft=trained).generate("a", greedy(5))
    assert ["other weights" in record.message for record in caplog.records] == [True]


def test_methods_and_drafters_that_do_not_go_together(target, copy, tmp_path):
    lone = save_block_drafter(tmp_path / "lone")
    for model, settings, named in [
        (target, {"method": "chain", "draft": copy}, "block drafter, which chain cannot use"),
        (target, {"method": "dflash", "draft": target}, "whole model"),
        (target, {"method": "dflash"}, "No drafter is known.*foredraft train"),
        (target, {"method": D2SDSettings(second=target), "draft": copy}, "whole model"),
        (target, {"method": D2SDSettings(second=lone), "draft": copy}, "target_layer_ids"),
        (target, {"method": "dflash", "draft": copy, "draft_tokens": 6}, "lower draft_tokens to 5"),
        (target, {"method": "dflash", "draft": copy, "acceptance": "rejection"}, "sampled chain"),
        (copy, {}, "not a whole model"),
    ]:
        with pytest.raises(ForedraftError, match=named):
            LLM(model, **settings)
    for make in (lambda: DFlashSettings(width=0), lambda: D2SDSettings(branches=-1), lambda: D2SDSettings(rows=1.5)):
        with pytest.raises(ForedraftError, match=r"width|branches|rows"):
            make()


def test_the_bundled_drafters_are_small():
    assert 1 << 20 < sum(path.stat().st_size for path in BUNDLED.rglob("*")) < 40 << 20
