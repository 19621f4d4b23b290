"""Compares the time of SMC-SD's unguarded rounds with what the two models' cost curves predict for their rows.

A curve is the best of a few passes with no context, so plain steps take turns with the rounds as a control. The last
column scales the curves by that control, as the engine's planner does.

python benchmarks/smc_rounds.py MODEL PROMPTS [--quantize int8] [--settings 4x2 4x4]
"""

import argparse
from collections import defaultdict

import numpy as np

from foredraft import SamplingParams, SMCParams
from foredraft.data.prompts import read_prompts, sample_prompts
from foredraft.drafters.loading.timing import decoder_pass
from foredraft.engine.costs import CostCurve, time_pass
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.core import Runtime


def count_rows(decoder):
    """Return a list to which each of the model's forward passes adds its number of rows."""
    counts, run = [], decoder.forward

    def counted(rows):
        counts.append(len(rows.tokens))
        return run(rows)

    decoder.forward = counted
    return counts


def choose(setting):
    if setting == "plain":
        return {"speculate": False}
    particles, drafts = map(int, setting.split("x"))
    return {"smc": SMCParams(particles=particles, draft_tokens=drafts, guard=0)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("--quantize")
    parser.add_argument("--settings", nargs="+", default=["4x2", "4x3", "4x4", "4x8"], metavar="PARTICLESxDRAFTS")
    parser.add_argument("--limit", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()

    sums = defaultdict(lambda: np.zeros(6))
    with Runtime(RuntimeConfig(model=arguments.model, method="smc", quantize=arguments.quantize)) as runtime:
        engine = runtime.engine
        models = engine.target, runtime.particle_drafter.model.decoder
        passes = [count_rows(model) for model in models]
        for seed, prompt in enumerate(sample_prompts(read_prompts(arguments.prompts), arguments.limit, 0)):
            curves = [CostCurve(time_pass(decoder_pass(model))) for model in models]  # A machine's speed drifts.
            for setting in ["plain", *arguments.settings]:
                params = SamplingParams(temperature=0.7, max_tokens=arguments.max_tokens, seed=seed, **choose(setting))
                stream = runtime.stream(prompt.opening(), params)
                next(stream)  # The prefill is not timed.
                for counts in passes:
                    counts.clear()
                result = list(stream)[-1].result
                predicted = sum(curve(rows) for curve, counts in zip(curves, passes, strict=True) for rows in counts)
                rounds, seconds = result.stats.steps, result.stats.decode_seconds
                size = result.smc.effective_sample_size * rounds if result.smc else rounds
                sums[setting] += rounds, len(result.token_ids) - 1, sum(passes[0]), size, seconds, predicted

    level = sums["plain"][4] / sums["plain"][5]
    print("Setting  Tokens/s  Rows a round  ESS  Round, ms  Predicted, ms  Ratio  Levelled")
    for setting, (rounds, tokens, rows, size, seconds, predicted) in sums.items():
        print(
            f"{setting:7}  {tokens / seconds:8.1f}  {rows / rounds:12.1f}  {size / rounds:3.1f}  "
            f"{1000 * seconds / rounds:9.0f}  {1000 * predicted / rounds:13.0f}  {seconds / predicted:5.2f}  "
            f"{seconds / predicted / level:8.2f}"
        )


if __name__ == "__main__":
    main()
