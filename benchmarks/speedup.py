"""Compares the default method's decoding speed with plain decoding's, for each category of prompt.

Both run in one process and take turns on each prompt, which is prefilled only once. That makes many long prompts
affordable on a small machine. Lookup remembers nothing between replies.

python benchmarks/speedup.py MODEL PROMPTS [--quantize int8] [--temperature 0 0.7] [--limit 52] [--system FILE]
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from foredraft import LLM, Result, SamplingParams
from foredraft.bench.cells import markdown_table
from foredraft.data.prompts import read_prompts, sample_prompts

HEADER = ("Category", "Replies", "`plain`, tokens/s", "`auto`", "Ratio", "Tokens a step", "Same tokens")


class Pair(NamedTuple):
    plain: Result
    auto: Result


def answer_twice(llm: LLM, messages: list, temperature: float, max_tokens: int, seed: int) -> Pair:
    """The order alternates with the seed."""
    settings = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    order = (False, True) if seed % 2 else (True, False)
    results = {on: llm.chat(messages, SamplingParams(**settings, speculate=on))[0] for on in order}
    return Pair(plain=results[False], auto=results[True])


def decoded(results: Sequence[Result]) -> int:
    """The first token of each reply comes from the prefill, and is left out."""
    return sum(len(result.token_ids) - 1 for result in results)


def table_row(category: str, pairs: Sequence[Pair]) -> list[str]:
    plain, auto = zip(*pairs, strict=True)
    slow, fast = (decoded(each) / sum(result.stats.decode_seconds for result in each) for each in (plain, auto))
    per_step = decoded(auto) / sum(result.stats.steps for result in auto)
    same = sum(pair.plain.token_ids == pair.auto.token_ids for pair in pairs)
    speeds = f"{slow:.1f}", f"{fast:.1f}", f"{fast / slow:.2f}x"
    return [category, str(len(pairs)), *speeds, f"{per_step:.2f}", f"{same}/{len(pairs)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("--quantize")
    parser.add_argument("--temperature", type=float, nargs="+", default=[0.0])
    parser.add_argument("--limit", type=int, default=52, help="the prompts are drawn from each category in turn")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--system", type=Path, help="a text that comes before every prompt, for a long context")
    arguments = parser.parse_args()
    prompts = sample_prompts(read_prompts(arguments.prompts), arguments.limit, 0)
    if arguments.system:
        prompts = [replace(prompt, system=arguments.system.read_text()) for prompt in prompts]

    pairs = {temperature: defaultdict(list) for temperature in arguments.temperature}
    with LLM(arguments.model, quantize=arguments.quantize, lookup_memory=False) as llm:
        for seed, prompt in enumerate(prompts):
            for temperature, by_category in pairs.items():
                pair = answer_twice(llm, prompt.opening(), temperature, arguments.max_tokens, seed)
                by_category[prompt.category or "none"].append(pair)
    for temperature, by_category in pairs.items():
        groups = {**dict(sorted(by_category.items())), "all": [pair for each in by_category.values() for pair in each]}
        print(f"Temperature {temperature:g}\n\n{markdown_table(HEADER, map(table_row, groups, groups.values()))}\n")


if __name__ == "__main__":
    main()
