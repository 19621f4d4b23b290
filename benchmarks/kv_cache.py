"""Measures what the 8-bit KV cache costs in accuracy, beside quantised weights, and what it gains in speed.

The text is the prompts end to end. The divergence is from the first of `--weights` with its cache in fp16, at the last
`--scored` positions. The passes are timed after the whole text, with the two caches taking turns.
"""

import argparse
import time
from itertools import product

import numpy as np
import torch

from foredraft.cache.table import pages_for
from foredraft.data.prompts import read_prompts, sample_prompts
from foredraft.models.source import ModelSource
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.rows import Rows
from foredraft.runtime.footprint import Planned
from foredraft.text.tokenizer import Tokenizer

CHUNK, ROUNDS, CACHES = 256, 7, ("fp16", "int8")


def run(decoder, tokens, start, outputs=()):
    rows = Rows(outputs=list(outputs))
    rows.add_sequence(range(pages_for(start + len(tokens))), tokens, start)
    return np.array(decoder.run(rows))


def log_probs(decoder, tokens, scored):
    chunks = []
    for start in range(0, len(tokens), CHUNK):
        chunk = tokens[start : start + CHUNK]
        chunks.append(run(decoder, chunk, start, range(max(0, len(tokens) - scored - start), len(chunk))))
    return torch.from_numpy(np.concatenate(chunks)).log_softmax(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("--weights", nargs="+", default=["stored", "int8", "int4"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--scored", type=int, default=1024)
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 4, CHUNK], help="the passes to time")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    source, prompts = ModelSource(arguments.model), sample_prompts(read_prompts(arguments.prompts), 130, 0)
    text = "\n\n".join(turn for prompt in prompts for turn in prompt.turns)
    tokens, base = Tokenizer(source.vocabulary, source.name).encode(text)[: arguments.tokens], None
    pages = pages_for(len(tokens) + max([0, *arguments.rows]))
    print("| Weights | Cache | Mean KL | Same top token |", *(f"{rows} rows, ms |" for rows in arguments.rows))
    for weights in arguments.weights:
        quantize = None if weights == "stored" else weights
        backends = {cache: CpuBackend(arguments.threads, kv_cache_dtype=cache) for cache in CACHES}
        decoders = {cache: Planned(source, backend, quantize).decoder(pages) for cache, backend in backends.items()}
        actual = {cache: log_probs(decoder, tokens, arguments.scored) for cache, decoder in decoders.items()}
        base, seconds = actual["fp16"] if base is None else base, {}
        for _, rows, cache in product(range(ROUNDS), arguments.rows, CACHES):
            started = time.perf_counter()
            run(decoders[cache], tokens[:rows], len(tokens), [rows - 1])
            seconds.setdefault((cache, rows), []).append(time.perf_counter() - started)
        for cache in CACHES:
            divergence = (base.exp() * (base - actual[cache])).sum(1).mean()
            same = (base.argmax(1) == actual[cache].argmax(1)).float().mean()
            times = (f"{1000 * np.median(seconds[cache, rows]):.1f} |" for rows in arguments.rows)
            print(f"| {weights} | {cache} | {divergence:.5f} | {same:.1%} |", *times, flush=True)


if __name__ == "__main__":
    main()
