"""Tabulates SMC-SD's quality and its tokens a pass against its rows, beside an exact tree of the same size.

Quality is the target's log-probability of each token, less what the target's own samples would average in the same
place. An exact method scores 0, apart from noise, and a text that the target finds less likely scores below it.

python benchmarks/smc_curve.py MODEL PROMPTS [--quantize int8] [--sizes 2x2 4x4 8x8]
"""

import argparse
from collections.abc import Sequence

import numpy as np

from foredraft import LLM, Result, SamplingParams, SMCParams, TokenLogprobs, TreeSettings
from foredraft.bench.cells import markdown_table
from foredraft.data.prompts import read_prompts, sample_prompts

TEMPERATURE = 0.7
LIKELIEST = 20  # At this temperature, so many tokens hold nearly all of the probability.
HEADER = ("Particles x draft tokens", "Decoding", "Rows a pass", "Tokens a pass", "Quality, nats a token")


def excess(token: TokenLogprobs) -> float:
    logprobs = np.array(list(token.top.values()))
    return token.logprob - np.average(logprobs, weights=np.exp(logprobs / TEMPERATURE))


def per_pass(results: Sequence[Result]) -> tuple[float, float]:
    """The mean rows and tokens of the target's passes. The first token of a reply comes from the prefill."""
    steps = sum(result.stats.steps for result in results)
    drafted, tokens = sum(result.stats.drafted for result in results), sum(len(each.token_ids) - 1 for each in results)
    return 1 + drafted / steps, tokens / steps


def cells(results: Sequence[Result]) -> list[str]:
    """± is the standard error over the tokens."""
    rows, tokens = per_pass(results)
    scores = np.array([excess(token) for result in results for token in result.logprobs])
    return [f"{rows:.1f}", f"{tokens:.2f}", f"{scores.mean():+.2f} ±{scores.std() / len(scores) ** 0.5:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("--draft")
    parser.add_argument("--quantize")
    parser.add_argument("--sizes", nargs="+", default=["2x2", "4x4", "8x8"], metavar="PARTICLESxDRAFTS")
    parser.add_argument("--limit", type=int, default=13)
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    prompts = [prompt.opening() for prompt in sample_prompts(read_prompts(arguments.prompts), arguments.limit, 0)]

    def answer(method: str | TreeSettings, depth: int, smc: SMCParams | None = None) -> list[Result]:
        sampling = {"temperature": TEMPERATURE, "max_tokens": arguments.max_tokens, "logprobs": LIKELIEST, "smc": smc}
        models = {"model": arguments.model, "draft": arguments.draft, "quantize": arguments.quantize}
        with LLM(**models, method=method, draft_tokens=depth, lookup_memory=False) as llm:
            return [llm.chat(each, SamplingParams(**sampling, seed=seed))[0] for seed, each in enumerate(prompts)]

    table = []
    for size in arguments.sizes:
        particles, depth = map(int, size.split("x"))
        guarded, paper = (answer("smc", depth, SMCParams(particles=particles, guard=each)) for each in (None, 0))
        tree = answer(TreeSettings(rows=round(per_pass(guarded)[0]) - 1), depth)
        named = {"Exact tree": tree, "With the guard": guarded, "The paper's form": paper}
        table += [[size, name, *cells(results)] for name, results in named.items()]
    print(markdown_table(HEADER, table))


if __name__ == "__main__":
    main()
