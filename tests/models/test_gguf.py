"""GGUF files against the models that they were converted from."""

import dataclasses
import json
import os

import gguf
import logits
import numpy as np
import psutil
import pytest
import torch
from blocks_of_weights import random_blocks
from engines import engine_of, greedy, outcome, refusal
from gguf import GGMLQuantizationType
from gguf_files import convert, save_tiny_gguf
from safetensors.torch import load_file, save_file
from tiny import EOS_TOKEN_ID, LLAMA_LIKE, SPECIAL_TOKENS, VOCAB_SIZE, save_tiny_model
from transformers import AutoModelForCausalLM

from foredraft import LLM, ForedraftError, SamplingParams, StructuredOutputsParams
from foredraft.checkpoints import safetensors as checkpoint
from foredraft.drafters.loading.identity import identify
from foredraft.models.loaders import CheckpointLoader
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.dtype import DType
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.text.tokenizer import Tokenizer

PROMPT = "The quick brown fox"
DOWN = "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("original"), intermediate_size=256)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def tensors_of(original):
    """The original's tensors under the names that llama.cpp gives them."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), load_file(original / "model.safetensors")
    return {names.get_name(name, try_suffixes=(".weight",)): tensor for name, tensor in tensors.items()}


def rounded(tensor, kind):
    """As the gguf library stores and restores it."""
    kind = GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))


@pytest.mark.parametrize(
    ("family", "config"),
    [*((family, {}) for family in LLAMA_LIKE), ("llama3", {}), ("llama", {"attention_bias": True, "mlp_bias": True})],
)
def test_each_family_has_the_config_and_text_of_its_original(tmp_path, family, config):
    """`make test-gguf` converts every family with llama.cpp's own script."""
    path = save_tiny_gguf(tmp_path, family, **config)
    ours, theirs = (dataclasses.asdict(ModelSource(model).config) for model in (path, tmp_path))
    for our_layer, their_layer in zip(ours["layers"], theirs["layers"], strict=True):
        our_rope, their_rope = (
            (layer["mixer"].pop("rope") or {}).get("frequencies", ()) for layer in (our_layer, their_layer)
        )
        assert our_rope == pytest.approx(their_rope, rel=1e-6)
    differences = {
        "architecture": family.replace("mistral", "llama").replace("llama3", "llama"),
        "names": ours["names"],
    }
    assert ours == theirs | differences | {"eos_token_ids": {256, EOS_TOKEN_ID}}

    prompt = list(PROMPT.encode())
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=None)
    [result] = LLM(path, method="plain").generate(PROMPT, greedy(12))
    assert list(result.token_ids) == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("kind", "storage"),
    [*((name, DType[name]) for name in ("BF16", "F16", "F32", "Q8_0", "Q4_0", "Q5_0", "MXFP4")), ("Q5_1", DType.Q8_0)],
)
def test_weights_are_unchanged_in_chunks_that_cut_through_heads(original, path, monkeypatch, caplog, kind, storage):
    monkeypatch.setattr(checkpoint, "CHUNK_BYTES", 5 * 64 * 4)
    source = ModelSource(convert(original, path, kind))
    weights = source.weights()
    assert (weights.storage(DOWN), weights.paths) == (storage, [path])
    assert source.quantized == (storage if kind[0] == "Q" else None)
    assert bool(caplog.messages) == (kind == "Q5_1")
    for name, tensor in tensors_of(original).items():
        expected = rounded(tensor, kind)
        assert np.array_equal(weights.read(name, tensor.shape), expected)
        assert np.array_equal(np.concatenate([rows for _, rows in weights.read_chunks(name, tensor.shape)]), expected)
        if kind in ("Q8_0", "Q4_0", "Q5_0", "MXFP4") and tensor.ndim == 2:
            blocks = np.concatenate([rows for _, rows in weights.read_chunks(name, tensor.shape, stored=True)])
            assert np.array_equal(gguf.dequantize(blocks.view(np.uint8), GGMLQuantizationType[kind]), expected)


@torch.no_grad()
def test_a_q4_0_file_runs_as_the_model_with_its_rounded_weights(original, path):
    """Activations are rounded too, but to 8 bits, so that error is far smaller than the one that 4 bits make."""
    [result] = LLM(convert(original, path, "Q4_0"), method="plain").generate(PROMPT, greedy(60, logprobs=0))
    tokens, reference = (
        torch.tensor([*PROMPT.encode(), *result.token_ids]),
        AutoModelForCausalLM.from_pretrained(original),
    )

    def error():
        expected = reference(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[-60:, 0]
        return (torch.tensor([entry.logprob for entry in result.logprobs]) - expected).abs().mean()

    from_original = error()
    for parameter in reference.parameters():
        parameter.copy_(rounded(parameter, "Q4_0"))
    assert error() < from_original / 8


def test_projections_of_different_types_each_keep_their_own(original, path):
    values = tensors_of(original)["blk.0.attn_v.weight"].numpy()
    source, backend = (
        ModelSource(convert(original, path, "Q4_0", tensors={"blk.0.attn_v.weight": values})),
        CpuBackend(1),
    )
    mixed, uniform = load_weights(source.config, source.weights(), backend, quantize=None).layers
    assert [segment.dtype for segment in mixed.attention.qkv] == [DType.Q4_0, DType.F32]
    assert [segment.dtype for segment in uniform.attention.qkv] == [DType.Q4_0]
    expected = logits.ours(path, logits.TOKENS, ReferenceBackend())
    assert np.abs(logits.ours(path, logits.TOKENS, backend) - expected).mean() < 0.05 * expected.std()


def test_a_type_without_kernels_is_widened_with_one_notice(original, path, caplog):
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(64, 256)).astype("f") / 16, GGMLQuantizationType.Q4_1)
    convert(original, path, "Q4_0", tensors={"blk.1.ffn_down.weight": (blocks, GGMLQuantizationType.Q4_1)})
    assert len(LLM(path, method="plain").generate(PROMPT, greedy(3))[0].token_ids) == 3
    [notice] = caplog.messages
    assert notice.startswith(f"The Q4_1 weights of {path} are widened to int8")
    source = ModelSource(path)
    assert (source.quantized, source.weights().storage(DOWN)) == (DType.Q4_0, DType.Q8_0)
    [(_, rows)] = source.weights().read_chunks(DOWN, [64, 256], stored=True)
    assert np.array_equal(rows, gguf.dequantize(blocks, GGMLQuantizationType.Q4_1))


def test_a_mixture_of_k_quants_runs_as_it_is(tmp_path, caplog):
    """The values have another type than the queries and keys, as in Q4_K_M, and the up projection than its gate."""
    original = save_tiny_model(tmp_path, hidden_size=256, intermediate_size=512, tie_word_embeddings=True)
    kinds = {"token_embd": "Q6_K", "attn_v": "Q6_K", "attn_output": "Q5_K", "ffn_up": "Q3_K", "ffn_down": "IQ4_XS"}
    tensors = {}
    for index, each in enumerate(gguf.GGUFReader(convert(original, tmp_path / "floats.gguf")).tensors):
        if each.data.ndim == 2:
            dtype = DType[kinds.get(each.name.split(".")[-2], "Q4_K")]
            blocks = random_blocks(dtype, *each.data.shape, size=each.data.std(), seed=index)
            tensors[each.name] = blocks.view(np.uint8), GGMLQuantizationType[dtype.name]
    path = convert(original, tmp_path / "mixed.gguf", tensors=tensors)
    expected = logits.ours(path, logits.TOKENS, ReferenceBackend())
    assert np.abs(logits.ours(path, logits.TOKENS, CpuBackend(2)) - expected).mean() < 0.05 * expected.std()
    llm = LLM(path, method="chain", draft=path, draft_tokens=3, quantize="int8")
    [drafted], [plain] = (each.generate(PROMPT, greedy(30)) for each in (llm, LLM(path, method="plain")))
    assert outcome(drafted) == outcome(plain)
    assert engine_of(llm).target.nbytes < 1.05 * sum(blocks.nbytes for blocks, _ in tensors.values())
    assert not caplog.messages

    source, chosen = ModelSource(path), np.array([7, 258, 3])
    loader = CheckpointLoader(source.config, source.weights(), CpuBackend(1), quantize="int8")
    assert loader.some_rows("token_embd", [259, 256], chosen).dtype is DType.Q6_K  # as a drafter's shortlist is made


def test_resident_memory_does_not_grow_with_the_file(original, path):
    shape = (1 << 19, 64)
    convert(original, path, tensors={"output.weight": np.zeros(shape, np.float32)})
    process = psutil.Process()
    before = process.memory_info().rss
    peak = max(process.memory_info().rss for _ in ModelSource(path).weights().read_chunks("output.weight", shape))
    assert peak - before < path.stat().st_size / 2
    path.unlink()


def test_either_format_drafts_for_the_other(original, path):
    convert(original, path, "Q8_0")
    for model, draft in [(path, original), (original, path)]:
        [plain] = LLM(model, method="plain").generate(PROMPT, greedy(30))
        [drafted] = LLM(model, method="chain", draft=draft, draft_tokens=3).generate(PROMPT, greedy(30))
        assert outcome(drafted) == outcome(plain)
        assert drafted.stats.accepted > 15


def test_chat_with_structured_output(original, path):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    params = SamplingParams(
        temperature=0, structured_outputs=StructuredOutputsParams(json=schema | {"additionalProperties": False})
    )
    [result] = LLM(convert(original, path, "Q8_0"), method="plain").chat([{"role": "user", "content": "Hi"}], params)
    assert json.loads(result.text).keys() == {"ok"}


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_quantised_copy_keeps_its_identity_and_another_model_has_its_own(tmp_path, family):
    copy = ModelSource(save_tiny_gguf(tmp_path / "one", family, "Q4_0", vocab_size=VOCAB_SIZE + 5))
    other = ModelSource(save_tiny_gguf(tmp_path / "other", family, "Q4_0", seed=1))
    original = ModelSource(tmp_path / "one")
    for made_for, target in [(original, copy), (copy, original)]:
        identity = identify(made_for, Tokenizer(made_for.vocabulary, "made for").digest)
        identity.check_shape("a drafter", target, Tokenizer(target.vocabulary, "target").digest)
        assert identity.has_weights_of(target)
        assert not identity.has_weights_of(other)


def test_a_fine_tune_that_leaves_the_norms_is_still_told_apart_in_safetensors(original, tmp_path):
    path = save_tiny_model(tmp_path, intermediate_size=256) / "model.safetensors"
    tensors = load_file(path)
    down = "model.layers.1.mlp.down_proj.weight"
    save_file(tensors | {down: tensors[down] * 1.1}, path)
    assert not identify(ModelSource(original), "").has_weights_of(ModelSource(tmp_path))


def test_a_folder_with_one_model_in_several_parts(original, tmp_path, path):
    convert(original, path, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    for model in (tmp_path, second):
        weights = ModelSource(model).weights()
        assert weights.paths == [first, second, third]
        assert all(np.array_equal(weights.read(name, t.shape), t) for name, t in tensors_of(original).items())
    third.unlink()
    with pytest.raises(ForedraftError, match=f"{third.name} is missing"):
        ModelSource(first)
    assert "is one of 3 parts" in refusal(first.rename(path))
    assert f"give one as {tmp_path}/FILE, from {first.name}, model.gguf" in refusal(tmp_path)


def test_sampling_defaults(original, path):
    convert(original, path, metadata={"general.sampling.temp": 0.7, "general.sampling.top_k": 20})
    assert ModelSource(path).config.sampling_defaults == {"temperature": 0.7, "top_k": 20}


@pytest.mark.parametrize(("template", "ends"), [("{{ '<|eot_id|>' }}", {256, 257, 258}), (None, {256})])
def test_llama_3_ends_its_turn_only_if_it_has_turns(original, path, template, ends):
    tokens = list(map(Tokenizer(original, "original")._backend.id_to_token, range(256)))
    metadata = {
        "tokenizer.ggml.tokens": [*tokens, "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"],
        "tokenizer.ggml.eos_token_id": 256,
        "tokenizer.chat_template": template,
    }
    assert ModelSource(convert(original, path, metadata=metadata)).config.eos_token_ids == ends


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"general.architecture": "deepseek2"}, "architecture 'deepseek2'"),
        ({"general.type": "adapter"}, "type 'adapter'"),
        ({"llama.expert_count": 8}, "mixture of experts"),
        ({"llama.pooling_type": 3}, "embedding or ranking"),
        ({"llama.attention.causal": False}, "bidirectional"),
        ({"llama.rope.scaling.type": "dynamic", "llama.rope.scaling.factor": 4.0}, "'dynamic'"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count 8"),
        ({"llama.block_count": None}, "block_count in the model's config is missing"),
        ({"llama.block_count": 1}, "tensor blk.1."),
        ({"llama.attention.head_count": [4, 2]}, "attention.head_count"),
        ({"llama.feed_forward_length": 32}, "where its config implies [32, 64]; convert or download"),
        ({"tokenizer.ggml.tokens": None}, "tokenizer.ggml.tokens"),
        ({"tokenizer.ggml.merges": [1]}, "tokenizer.ggml.merges"),
        ({"tokenizer.ggml.merges": ["no such"]}, "cannot load the tokenizer"),
        ({"tokenizer.ggml.tokens": [*map(str, range(257)), *SPECIAL_TOKENS[:1] * 2]}, "a token twice"),
        ({"tokenizer.ggml.pre": "deepseek-coder"}, "'deepseek-coder'"),
        ({"tokenizer.ggml.pre": None}, "'default'"),
        ({"tokenizer.ggml.model": "t5"}, "'t5'"),
    ],
)
def test_metadata_that_is_refused_by_name(original, path, metadata, named):
    assert named in refusal(convert(original, path, metadata=metadata))


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"blk.0.attn_q_norm.weight": np.ones(16, np.float32)}, "blk.0.attn_q_norm.weight is no part"),
        ({"blk.0.attn_norm.bias": np.ones(64, np.float32)}, "blk.0.attn_norm.bias is no part"),
        ({"blk.0.attn_v.weight": np.ones((32, 64), np.int8)}, "blk.0.attn_v.weight is in I8"),
        ({"blk.1.ffn_down.weight": None}, f"lacks the tensor {DOWN}"),
        ({"token_embd.weight": None}, "no matrix token_embd.weight"),
    ],
)
def test_tensors_that_are_refused_by_name(original, path, tensors, named):
    assert named in refusal(convert(original, path, tensors=tensors))


def test_a_file_cut_anywhere_is_refused(original, path):
    size = convert(original, path).stat().st_size
    for length in [size - 40, size // 2, *range(6000, 3, -97)]:
        os.truncate(path, length)
        assert "truncated or damaged" in refusal(path)


def test_a_damaged_header_opens_or_is_refused(original, path):
    data = convert(original, path, "Q4_0").read_bytes()
    refused = 0
    for offset in [*range(0, 700, 5), *range(700, gguf.GGUFReader(path).data_offset, 23)]:
        path.write_bytes(data[:offset] + b"\xff\xff" + data[offset + 2 :])
        try:
            ModelSource(path)
        except ForedraftError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("content", "named"),
    [(b"", "not in the GGUF format"), (b"<html>", "not in the GGUF format"), (b"version https://", "Git LFS pointer")],
)
def test_what_is_not_a_gguf_file(path, content, named):
    path.write_bytes(content)
    assert named in refusal(path)


def test_big_endian(original, path):
    assert "big-endian" in refusal(convert(original, path, endianess=gguf.GGUFEndian.BIG))


def test_a_type_that_the_library_does_not_know(original, path):
    data = bytearray(convert(original, path).read_bytes())
    name = b"output_norm.weight"
    data[data.index(name) + len(name) + 4 + 8] = 200  # after the number of dimensions, and the one dimension
    path.write_bytes(data)
    assert "tensors of type 200" in refusal(path)
