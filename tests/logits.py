"""A model's logits from transformers in fp32 and from our back ends. docs/architecture.md states the tolerances."""

import numpy as np
import torch
from tiny import VOCAB_SIZE
from transformers import AutoModelForCausalLM

from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.rows import Rows

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=90).tolist()
FP32_CACHE, FP16_CACHE = 1e-3, 0.1


def theirs(model, tokens):
    with torch.no_grad():
        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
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
