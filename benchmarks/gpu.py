"""Fills the table in docs/gpu.md, from random weights of Qwen3-8B's shape. It needs 17 GB of temporary disk.

python benchmarks/gpu.py [--write docs/gpu.md] [--bandwidth GB_PER_SECOND]
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from foredraft import ForedraftError, SamplingParams
from foredraft.cache.table import pages_for
from foredraft.ops.rows import Rows
from foredraft.runtime.core import Runtime, RuntimeConfig
from foredraft.runtime.devices import DeviceConfig, choose_hardware

QWEN3_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
MODES = {
    "Default": {},
    "`row_invariant=True`": {"row_invariant": True},
    "`cuda_graphs=False`": {"cuda_graphs": False},
}
TABLE = re.compile(r"(?<=<!-- bench-gpu -->\n).*(?=<!-- /bench-gpu -->)", re.DOTALL)


def save_model(folder, shape, device):
    """Save a random model, and return it as transformers runs it."""
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**shape), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a"))).save_pretrained(folder)
    return model.eval()


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def tree(context, count):
    """`count` rows that all ask for logits: the newest token, and a binary tree of draft tokens below it."""
    rows, paths = Rows(outputs=list(range(count))), [()]
    rows.add_sequence(range(pages_for(context + count)), [1], context - 1)
    for node in range(1, count):
        paths.append((*paths[(node - 1) // 2], context + node - 1))
        rows.add_node(node, context, paths[node])
    return rows


def rated_bandwidth(device):
    """Bytes a second: two transfers for each cycle of the memory's clock, each as wide as its bus."""
    facts = torch.cuda.get_device_properties(device)
    if not hasattr(facts, "memory_clock_rate"):
        raise SystemExit("This PyTorch does not report the memory's clock; give --bandwidth.")
    return 2 * facts.memory_clock_rate * 1e3 * facts.memory_bus_width / 8


def measure(folder, peer, settings, arguments):
    """The bytes that a pass reads, then the seconds of a step, a pass of 1 row, one of 32, and a step of `peer`.

    Each time is the median over rounds in which both engines take a turn. Prefill is left out.
    """
    prompt, count = [1 + place % 100 for place in range(arguments.context)], arguments.tokens
    params = SamplingParams(temperature=0, max_tokens=1 + count, ignore_eos=True)

    def generate(tokens):
        ids = torch.tensor([prompt], device=peer.device)
        return seconds(lambda: peer.generate(ids, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens).cpu())

    room = 2 * (arguments.context + count) + 64
    with Runtime(RuntimeConfig(model=folder, method="plain", device="cuda", cache_tokens=room, **settings)) as runtime:
        target, rounds = runtime.engine.target, []
        for _ in range(1 + arguments.rounds):  # The first round compiles kernels and captures graphs, and is dropped.
            runtime.reset_prefix_cache()
            step = runtime.generate([prompt], params)[0].stats.decode_seconds / count
            passes = [tree(arguments.context, rows) for rows in (1, 32)]
            one, many = (seconds(lambda rows=rows: target.run(rows)) for rows in passes)
            rounds.append((step, one, many, (generate(1 + count) - generate(1)) / count))
        return target.weights.pass_bytes, *map(statistics.median, zip(*rounds[1:], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="a page whose table is to be replaced")
    parser.add_argument("--bandwidth", type=float, help="in GB/s; default: from the memory's clock and bus")
    parser.add_argument("--shape", type=json.loads, default={}, help="JSON with changes to the model's config")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.write and not TABLE.search(arguments.write.read_text()):
        raise SystemExit(f"{arguments.write} has no table between bench-gpu marks; give docs/gpu.md.")
    try:
        backend = choose_hardware(DeviceConfig(device="cuda"), quantized=False, check_room=lambda _: None).target
    except ForedraftError as error:
        raise SystemExit(str(error)) from None
    bandwidth = 1e9 * arguments.bandwidth if arguments.bandwidth else rated_bandwidth(backend.device)

    lines = [
        f"{backend.name}, rated at {bandwidth / 1e9:.0f} GB/s, with a context of {arguments.context} tokens.",
        f"PyTorch {torch.__version__}, Triton {version('triton')}, transformers {version('transformers')}.",
        "",
        "| | Plain step, ms | Of the bandwidth | 32-row tree against one row | Against transformers |",
        "|---|---|---|---|---|",
    ]
    with tempfile.TemporaryDirectory() as folder:
        peer = save_model(folder, QWEN3_8B | arguments.shape, backend.device)
        for name, settings in MODES.items():
            read, step, one, many, theirs = measure(folder, peer, settings, arguments)
            figures = f"{1000 * step:.2f} | {read / step / bandwidth:.0%} | {many / one:.2f}x | {theirs / step:.2f}x"
            lines.append(f"| {name} | {figures} |")
    print(table := "\n".join(lines) + "\n")
    if arguments.write:
        arguments.write.write_text(TABLE.sub(lambda _: table, arguments.write.read_text()))


if __name__ == "__main__":
    main()
