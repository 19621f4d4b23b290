"""A model's logits from transformers in fp32 and from our back ends. docs/contributing.md states the tolerances."""

import numpy as np
import torch
from tiny import VOCAB_SIZE
from transformers import AutoModelForCausalLM

from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=90).tolist()
FP32_CACHE, FP16_CACHE = 1e-3, 0.1


def theirs(model, tokens, loader=AutoModelForCausalLM):
    with torch.no_grad():
        network = loader.from_pretrained(model, dtype=torch.float32)
        return network(torch.tensor([tokens])).logits[0].numpy()


def ours(model, tokens, backend, quantize=None):
    """Reads most of the text at once, and the rest a token at a time."""
    source = ModelSource(model)
    decoder = Decoder(
        source.config, load_weights(source.config, source.weights(), backend, quantize=quantize), backend, 8
    )
    logits = []
    for start, end in [(0, len(tokens) - 3), *((i, i + 1) for i in range(len(tokens) - 3, len(tokens)))]:
        rows = Rows(outputs=list(range(end - start)))
        rows.add_sequence([4, 1, 7, 0, 2, 6], tokens[start:end], start)
        logits.append(decoder.run(rows))
    return np.concatenate(logits)


def assert_agree(model, original=None, *, tokens=TOKENS, loader=AutoModelForCausalLM, quantised=False):
    """Both back ends run `model` as transformers runs it, or the `original` that it was made from."""
    expected = theirs(original or model, tokens, loader)
    assert expected.std() > 10 * FP16_CACHE
    assert np.abs(ours(model, tokens, ReferenceBackend(torch.float32)) - expected).max() < FP32_CACHE
    errors = np.abs(ours(model, tokens, CpuBackend(2)) - expected).max(1)
    # The kernels round a quantised matrix's inputs to 8 bits, which sends a few tokens to other experts.
    assert np.median(errors) < 0.1 * expected.std() if quantised else errors.max() < FP16_CACHE
