"""Measures the KL divergence of quantised models from the 16-bit one, for foredraft and for its peers.

All are compared with the distributions that llama.cpp saves for its F16 file, by its own formula. The text is the
prompts, in runs of 512 tokens whose second halves are scored.

python benchmarks/kl.py MODEL PROMPTS --llama-perplexity PROGRAM --f16 F16.gguf --theirs Q8_0.gguf Q4_0.gguf
"""

import argparse
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import torch

from foredraft.cache.table import pages_for
from foredraft.data.prompts import read_prompts, sample_prompts
from foredraft.models.source import ModelSource
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.rows import Rows
from foredraft.runtime.footprint import Planned

RUN = 512
SCORED = slice(RUN // 2, RUN - 1)
FAINTEST = -16  # llama.cpp leaves out the tokens below this log-probability


def read_base(path):
    """Yield each run's tokens from llama.cpp's saved logits, with log-probabilities [RUN / 2 - 1, vocabulary]."""
    length, vocabulary, runs = np.fromfile(path, np.int32, 3, offset=len(b"_logits_")).tolist()
    tokens = np.fromfile(path, np.int32, runs * length, offset=20).reshape(runs, length)
    row = np.dtype([("step", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.memmap(path, row, "r", 20 + tokens.nbytes).reshape(runs, -1)
    for own, saved in zip(tokens, rows, strict=True):
        yield own.tolist(), saved["lowest"][:, None] + saved["step"][:, None] * saved["steps"][:, :vocabulary]


def divergence(logits_of, base):
    """`logits_of` takes a run's tokens, and returns the logits after each of the scored ones."""
    divergences, same = [], []
    for tokens, expected in read_base(base):
        actual = torch.from_numpy(logits_of(tokens)).log_softmax(1).numpy()
        divergences += np.where(expected > FAINTEST, np.exp(expected) * (expected - actual), 0).sum(1).tolist()
        same += (actual.argmax(1) == expected.argmax(1)).tolist()
    return np.mean(divergences), np.std(divergences) / len(same) ** 0.5, 100 * np.mean(same)


def ours(model, quantize, backend, base):
    decoder = Planned(ModelSource(model), backend, quantize).decoder(pages_for(RUN))

    def logits_of(tokens):
        rows = Rows(outputs=list(range(RUN)[SCORED]))
        rows.add_sequence(list(range(pages_for(RUN))), tokens)
        return decoder.run(rows)

    return decoder.nbytes, *divergence(logits_of, base)


def openvino(folder, threads, base):
    sys.modules["openvino_telemetry"] = None  # OpenVINO sends no usage reports if it cannot import this package.
    import openvino

    model = openvino.compile_model(folder / "openvino_model.xml", "CPU", {"INFERENCE_NUM_THREADS": threads})
    request = model.create_infer_request()
    layout = {"attention_mask": np.ones((1, RUN), int), "position_ids": np.arange(RUN)[None]}
    layout["beam_idx"] = np.zeros(1, np.int32)

    def logits_of(tokens):
        request.reset_state()
        return request.infer({"input_ids": np.array([tokens]), **layout})["logits"][0, SCORED]

    return (folder / "openvino_model.bin").stat().st_size, *divergence(logits_of, base)


def theirs(llama, file):
    report = llama("-m", file, "--kl-divergence")
    mean, error = re.search(r"Mean +KLD: +(\S+) ± +(\S+)", report).groups()
    return file.stat().st_size, float(mean), float(error), float(re.search(r"Same top p: +(\S+)", report)[1])


def show(name, size, mean, error, same):
    print(f"| {name} | {size / 1e9:.2f} | {mean:.5f} ±{error:.5f} | {same:.1f}% |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("--llama-perplexity", required=True)
    parser.add_argument("--f16", required=True)
    parser.add_argument("--theirs", nargs="+", type=Path, required=True)
    parser.add_argument("--ours", nargs="+", type=Path, default=[], help="GGUF files for foredraft to run as well")
    parser.add_argument("--openvino", nargs="+", type=Path, default=[], help="its models; needs the openvino package")
    parser.add_argument("--runs", type=int, default=12)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--instruction-sets", nargs="+", default=[None])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder, "text"), Path(folder, "base")
        prompts = sample_prompts(read_prompts(arguments.prompts), 13 * arguments.runs, 0)
        text.write_text("\n\n".join(turn for prompt in prompts for turn in prompt.turns))
        common = ["-t", arguments.threads, "-c", RUN, "-b", RUN, "--kl-divergence-base", base]

        def llama(*options):
            command = list(map(str, [arguments.llama_perplexity, *common, *options]))
            return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

        llama("-m", arguments.f16, "-f", text, "--chunks", arguments.runs)
        print("| Weights | GB | Mean KL | Same top token |\n|---|---|---|---|")
        for file in arguments.theirs:
            show(f"llama.cpp, {file.stem}", *theirs(llama, file))
        for instruction_set, cache in product(arguments.instruction_sets, ("fp16", "int8")):
            backend = CpuBackend(arguments.threads, instruction_set, kv_cache_dtype=cache)
            setting = f"{backend.name}, {cache} cache"
            for quantize in ("int8", "int4"):
                show(f"{quantize}, {setting}", *ours(arguments.model, quantize, backend, base))
            for file in arguments.ours:
                show(f"{file.stem}, {setting}", *ours(str(file), None, backend, base))
        for folder in arguments.openvino:
            show(f"OpenVINO, {folder.name}", *openvino(folder, arguments.threads, base))


if __name__ == "__main__":
    main()
