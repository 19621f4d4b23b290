"""Adapters against the peft library, which wrote them."""

import json

import peft
import pytest
import torch
from engines import greedy, refusal
from published_layouts import save_multimodal
from safetensors.torch import load_file, save_file
from tiny import VOCAB_SIZE, save_tiny_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from foredraft import LLM
from foredraft.checkpoints import safetensors as checkpoint
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.reference.ops import to_torch
from foredraft.ops.rows import Rows
from foredraft.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = list(b"The quick fox")
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tied"), "llama3")


@torch.no_grad()
def save_adapter(folder, base, *, vocab_size=None, loader=AutoModelForCausalLM, **settings):
    """Returns the model with the adapter beside its weights, as it was trained."""
    torch.manual_seed(0)
    model = loader.from_pretrained(str(base))
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def logits(model, tokens):
    source, backend = ModelSource(model), ReferenceBackend(torch.float32)
    weights = load_weights(source.config, source.weights(), backend, quantize=None)
    rows = Rows(outputs=list(range(len(tokens))))
    rows.add_sequence([0, 1], tokens, 0)
    return torch.as_tensor(Decoder(source.config, weights, backend, 2).run(rows))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({}, {"target_modules": "all-linear"}),
        ({"dtype": "bfloat16", "shards": True}, {}),
        ({}, {"use_rslora": True}),
        ({}, {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 20, "q_proj": 3}}),
        ({}, {"use_dora": True}),
        ({}, {"layers_to_transform": [1], "modules_to_save": ["lm_head", "input_layernorm"]}),
        ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
        ({"family": "qwen2"}, {"bias": "all"}),
    ],
)
def test_every_tensor_is_what_peft_merges(tmp_path, monkeypatch, model, settings):
    monkeypatch.setattr(checkpoint, "CHUNK_BYTES", 5 * 64 * 4)
    base = save_tiny_model(tmp_path / "base", **model)
    merged = save_adapter(tmp_path / "adapter", base, **settings).merge_and_unload().state_dict()
    ours, unadapted = ModelSource(tmp_path / "adapter").weights(), ModelSource(base).weights()
    assert ours.names() == merged.keys()
    for name, tensor in merged.items():
        torch.testing.assert_close(
            torch.cat([to_torch(rows) for _, rows in ours.read_chunks(name, tensor.shape)]), tensor
        )
    assert any((to_torch(unadapted.read(name, t.shape)) - t).abs().max() > 0.05 for name, t in merged.items())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"vocab_size": VOCAB_SIZE + 3},
        {"vocab_size": VOCAB_SIZE + 3, "modules_to_save": ["embed_tokens"]},
        {"vocab_size": VOCAB_SIZE + 3, "target_modules": ["embed_tokens"]},
    ],
)
def test_a_tied_head_gives_the_logits_that_it_gave_in_training(tied, tmp_path, settings):
    """peft's own merge is no reference here: it adds the update of either table to both."""
    with torch.no_grad():
        expected = save_adapter(tmp_path, tied, **settings)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits(tmp_path, TOKENS), expected, atol=1e-3, rtol=0)


def test_as_model_and_as_drafter(target, tmp_path):
    model = save_adapter(tmp_path, target)
    expected = model.generate(torch.tensor([TOKENS]), max_new_tokens=12, do_sample=False, eos_token_id=None)
    [result] = LLM(tmp_path, method="chain", draft=tmp_path, draft_tokens=3).generate("The quick fox", greedy(12))
    assert list(result.token_ids) == expected[0, len(TOKENS) :].tolist()
    assert result.stats.accepted > 5


def test_the_weights_depend_on_both_models_files(target, tmp_path):
    save_adapter(tmp_path, target)
    ours = {tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"}
    assert set(ModelSource(tmp_path).weights().paths) == ours | {target / "model.safetensors", target / "config.json"}


def test_its_own_tokenizer_wins(target, tmp_path):
    save_adapter(tmp_path, target, vocab_size=VOCAB_SIZE + 1)
    assert Tokenizer(ModelSource(tmp_path).vocabulary, "adapter").size == VOCAB_SIZE
    tokenizer = AutoTokenizer.from_pretrained(target)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    assert Tokenizer(ModelSource(tmp_path).vocabulary, "adapter").encode("<new>") == [VOCAB_SIZE]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"task_type": "SEQ_CLS"}, "'SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"use_something_new": True}, "use_something_new"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"use_dora": True}, "lora_magnitude_vector missing"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "/absent/base"}, "adapter_config.json): There is no folder '/absent/base'"),
        ({"base_model_name_or_path": "owner/base", "revision": "v2"}, "revision 'v2'"),
    ],
)
def test_settings_that_are_refused_by_name(target, tmp_path, fields, named):
    save_adapter(tmp_path, target)
    edit_config(tmp_path, **fields)
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{QUERY}.lora_B.bias": torch.ones(64)}, "lora_B.bias, which is no part of plain LoRA"),
        ({f"{QUERY}.lora_B.weight": None}, "lora_B missing"),
        ({"base_model.model.score.weight": torch.ones(2, 64)}, "score.weight of"),
    ],
)
def test_tensors_that_are_refused_by_name(target, tmp_path, changes, named):
    save_adapter(tmp_path, target)
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: tensor for name, tensor in (load_file(path) | changes).items() if tensor is not None}, path)
    assert named in refusal(tmp_path)


def test_dora_on_the_embedding_is_refused(target, tmp_path):
    save_adapter(tmp_path, target, use_dora=True, target_modules=["embed_tokens"])
    assert "DoRA on the embedding" in refusal(tmp_path)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"intermediate_size": 48}])
def test_the_wrong_base(target, tmp_path, other):
    save_adapter(tmp_path, target)
    edit_config(tmp_path, base_model_name_or_path=str(save_tiny_model(tmp_path / "other", **other)))
    assert f"does not fit {tmp_path / 'other'}" in refusal(tmp_path)


def test_an_adapter_is_no_base(target, tmp_path):
    save_adapter(tmp_path, target)
    edit_config(tmp_path, base_model_name_or_path=str(tmp_path))
    assert "not a whole model" in refusal(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5_text", "ministral3"])
def test_an_adapter_of_a_multimodal_model(tmp_path, family):
    """In the second family, it also changes the part that sees images."""
    base = save_multimodal(tmp_path / "base", save_tiny_model(tmp_path / "text", family))
    patterns = {"alpha_pattern": {r"language_model\.layers\.1\..*": 20}}
    trained = save_adapter(tmp_path / "adapter", base, loader=AutoModelForImageTextToText, **patterns)
    assert (logits(tmp_path / "adapter", TOKENS) - trained(torch.tensor([TOKENS])).logits[0]).abs().max() < 1e-3
