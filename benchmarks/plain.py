"""Times plain decoding and prompts on a GGUF file, in turns with each peer's llama-bench, and what a tree costs.

The tokens are random, as llama-bench's are. A peer is its llama-bench with any flags, in quotes.

python benchmarks/plain.py FILE.gguf --peer llama.cpp=llama-bench --peer "ik_llama.cpp=ik/llama-bench -rtr 1"
"""

import argparse
import json
import random
import shlex
import statistics
import subprocess
import time
from collections import defaultdict

from foredraft import SamplingParams
from foredraft.bench.cells import markdown_table
from foredraft.ops.rows import Rows
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.core import Runtime

TREE = (None, 0, 1, 2, 0, 1, 4, 0)  # the parent of each node
TREE_CONTEXT = 104  # This ends in the middle of a page, so a recurrent layer replays a usual number of tokens.


def time_peer(command: str, arguments: argparse.Namespace) -> tuple[float, float]:
    """Tokens a second for a prompt, and for decoding."""
    flags = {"m": arguments.model, "p": arguments.prompt, "n": arguments.tokens, "t": arguments.threads, "r": 1}
    words = [word for flag, value in flags.items() for word in (f"-{flag}", str(value))]
    output = subprocess.run([*shlex.split(command), *words, "-o", "json"], capture_output=True, check=True).stdout
    prompt, decoding = json.loads(output[output.index(b"[\n") :])
    return prompt["avg_ts"], decoding["avg_ts"]


def time_ours(runtime: Runtime, arguments: argparse.Namespace) -> tuple[float, float]:
    """The same through the whole engine. Decoding starts from one token, as in llama-bench."""
    seconds, vocabulary = [], range(runtime.engine.target.config.vocab_size)
    for prompt, tokens in ((arguments.prompt, 1), (1, arguments.tokens)):
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        started = time.perf_counter()
        list(runtime.stream(random.choices(vocabulary, k=prompt), params))
        seconds.append(time.perf_counter() - started)
    return arguments.prompt / seconds[0], arguments.tokens / seconds[1]


def tree_cost(runtime: Runtime) -> float:
    """The time of a pass over TREE, as a multiple of that over its root alone."""
    target, pool = runtime.engine.target, runtime.engine.scheduler.pool
    tokens, table, prompt = random.choices(range(target.config.vocab_size), k=TREE_CONTEXT), pool.open(()), Rows()
    pool.grow(table, TREE_CONTEXT + len(TREE))
    prompt.add_sequence(table.pages, tokens)
    target.run(prompt)
    table.num_computed_tokens = TREE_CONTEXT
    pool.publish(table, tokens)

    def timed(nodes: int) -> float:
        rows, paths = Rows(outputs=list(range(nodes))), []
        rows.add_sequence(table.pages)
        for node, parent in enumerate(TREE[:nodes]):
            paths.append((*(() if parent is None else paths[parent]), TREE_CONTEXT + node))
            rows.add_node(random.randrange(target.config.vocab_size), TREE_CONTEXT, paths[-1])
        started = time.perf_counter()
        target.run(rows)
        return time.perf_counter() - started

    return statistics.median(timed(len(TREE)) / timed(1) for _ in range(9))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    speeds = defaultdict(list)
    config = RuntimeConfig(model=arguments.model, method="plain", device="cpu", threads=arguments.threads)
    with Runtime(config) as runtime:
        list(runtime.stream([0], SamplingParams(max_tokens=2)))
        for _ in range(arguments.rounds):
            speeds["foredraft"].append(time_ours(runtime, arguments))
            for name, command in (peer.split("=", 1) for peer in arguments.peer):
                speeds[name].append(time_peer(command, arguments))
        cost = tree_cost(runtime)
    rows = (
        [name, *(f"{statistics.median(each):.1f}" for each in zip(*runs, strict=True))] for name, runs in speeds.items()
    )
    print(markdown_table(("Engine", "Prompt, tokens/s", "Decoding"), rows))
    print(f"\nA tree of {len(TREE)} rows takes {cost:.2f} times as long as one row.")


if __name__ == "__main__":
    main()
