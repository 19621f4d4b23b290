"""Shows where the time of a decoding step goes, and what a forward pass of the target costs by its number of rows.

python benchmarks/step.py MODEL PROMPTS [--quantize int8] [--method auto]

With --null-device in place of the prompts, it shows the host's time for a step over a GPU that does nothing. The model
then drafts for itself, and a small one will do.
"""

import argparse
import statistics
import time
from collections import Counter

from foredraft import LLM, SamplingParams
from foredraft.cache.table import pages_for
from foredraft.data.prompts import read_prompts, sample_prompts
from foredraft.ops import _native
from foredraft.ops.rows import Rows
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.core import Runtime

CONTEXT = 100
ROWS = (1, 4, 6, 8, 12, 16, 24, 128)
NULL_REQUESTS = (1, 8, 32, 128)


def watch(owner, method, totals, name):
    """Add the time of each call to the totals, and count the calls."""
    inner = getattr(owner, method)

    def timed(*arguments):
        started = time.perf_counter()
        result = inner(*arguments)
        totals[name()] += time.perf_counter() - started
        totals[name(), "calls"] += 1
        return result

    setattr(owner, method, timed)


def watch_threads(totals):
    """Add up the time in which the kernels' threads have tasks to share."""
    inner = _native.Program.run

    def counted(program, device, *arguments):
        before = device.shared_seconds
        inner(program, device, *arguments)
        totals["shared"] += device.shared_seconds - before

    _native.Program.run = counted


def mark_target(decoder, totals, running):
    """Count the target's rows, and keep `running[0]` naming the model that the kernels are working for."""
    inner = decoder.forward

    def marked(rows):
        running[0] = "target"
        totals["rows"] += len(rows.tokens)
        result = inner(rows)
        running[0] = "drafter"
        return result

    decoder.forward = marked


def pass_costs(decoder):
    """Return the median milliseconds of a forward pass for each number of rows."""
    pages = list(range(pages_for(CONTEXT + ROWS[-1])))
    decoder = decoder.some_layers(slice(None), len(pages))

    def timed(count, start=CONTEXT):
        rows = Rows(outputs=list(range(count)))
        rows.add_sequence(pages, list(range(count)), start)
        started = time.perf_counter()
        decoder.run(rows)
        return 1000 * (time.perf_counter() - started)

    timed(CONTEXT, 0)
    rounds = [[timed(count) for count in ROWS] for _ in range(5)]
    return dict(zip(ROWS, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def host_costs(model, method, draft_tokens):
    from null_device import NullDevice  # It needs PyTorch.

    params = SamplingParams(temperature=0, max_tokens=256, ignore_eos=True)
    settings = {"max_batch": max(NULL_REQUESTS), "cache_tokens": 2 * params.max_tokens * max(NULL_REQUESTS)}
    if method not in ("plain", "lookup"):
        settings |= {"draft": model, "draft_tokens": draft_tokens}
    with NullDevice() as device, LLM(model, method=method, device="cuda", **settings) as llm:
        for requests in NULL_REQUESTS:
            steps = [step for _ in range(3) for step in device.decode(llm, requests, params)]
            seconds, tokens, counts = zip(*(step for step in steps if not step.counts["captures"]), strict=True)
            last = ", ".join(f"{name} {count}" for name, count in sorted(counts[-1].items()))
            ms, each = 1000 * statistics.median(seconds), statistics.mean(tokens) / requests
            print(f"{requests:4} requests{ms:7.2f} ms a step, with {each:.1f} tokens a request; {last}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompts", nargs="?")
    source.add_argument("--null-device", action="store_true")
    parser.add_argument("--draft-tokens", type=int, help="with --null-device")
    parser.add_argument("--quantize")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--limit", type=int, default=13)
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    if arguments.null_device:
        host_costs(arguments.model, arguments.method, arguments.draft_tokens)
        return

    current, totals, running = Counter(), Counter(), ["drafter"]
    watch_threads(current)
    watch(_native.Program, "run", current, lambda: running[0])
    watch(_native.Device, "gumbel_top_k", current, lambda: "sampling")
    watch(_native.KVStore, "copy", current, lambda: "KV copy")
    with Runtime(
        RuntimeConfig(model=arguments.model, method=arguments.method, quantize=arguments.quantize, device="cpu")
    ) as runtime:
        target = runtime.engine.target
        mark_target(target, current, running)
        for prompt in sample_prompts(read_prompts(arguments.prompts), arguments.limit, 0):
            stream = runtime.stream(prompt.opening(), SamplingParams(temperature=0, max_tokens=arguments.max_tokens))
            next(stream)  # The prefill is not timed.
            current.clear()
            started = time.perf_counter()
            tokens = sum(len(piece.token_ids) for piece in stream)
            totals.update(current, whole=time.perf_counter() - started, tokens=tokens)
        costs = pass_costs(target)

    steps, parts = totals["target", "calls"], ("target", "drafter", "sampling", "KV copy")
    totals["Python"] = totals["whole"] - sum(totals[part] for part in parts)
    totals["one thread"] = totals["whole"] - totals["shared"]
    tokens, rows, drafter_passes = (totals[key] / steps for key in ("tokens", "rows", ("drafter", "calls")))
    print(f"{totals['tokens'] / totals['whole']:.1f} tokens/s.", end=" ")
    print(f"A step has {tokens:.2f} tokens, {rows:.1f} rows and {drafter_passes:.1f} passes of the drafter.")
    for part in (*parts, "Python", "whole", "one thread"):
        print(f"{part:11}{1000 * totals[part] / steps:7.2f} ms{totals[part] / totals['whole']:8.1%}")
    print("A pass, by rows:", ", ".join(f"{count}: {ms:.0f} ms" for count, ms in costs.items()))


if __name__ == "__main__":
    main()
