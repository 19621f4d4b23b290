"""Counts the tokens a step with and without lookup's memory of earlier requests, and checks that the text is the same.

Each workload starts with an empty memory, and its requests are separate conversations that are answered in turn. The
depth is fixed and decoding is greedy, so the counts do not depend on the machine's speed.

python benchmarks/lookup_memory.py MODEL [--quantize int8] [--methods lookup tree]
"""

import argparse
import sys

from foredraft import LLM, SamplingParams
from foredraft.data.prompts import BUILT_IN, read_prompts

DRAFT_TOKENS = 6
MAX_TOKENS = 96

FUNCTION = """def total(orders):
    result = 0
    for order in orders:
        if order["paid"]:
            result += order["price"] * order["count"]
    return result"""
CHANGES = (
    "add a docstring",
    "add a docstring and type hints",
    "add a docstring, and round the result to two places",
    "add a docstring, and skip orders whose count is zero",
    "add type hints, and rename result to amount",
    "add a docstring, and raise ValueError if orders is empty",
    "add type hints, and raise ValueError for a negative price",
    "add a docstring, and take a discount as an argument",
)
TABLES = ("users", "orders", "invoices", "products", "tickets", "payments", "reviews", "shipments")


def workloads():
    questions = {
        "Edits of one function": [f"Rewrite this function: {change}.\n\n{FUNCTION}" for change in CHANGES],
        "One task for many items": [
            f"Write a Python function that reads a row of the SQLite table {table} by its id." for table in TABLES
        ],
    }
    related = {name: [[{"role": "user", "content": text}] for text in texts] for name, texts in questions.items()}
    return related | {"Unrelated prompts": [prompt.opening() for prompt in read_prompts(BUILT_IN)]}


def answer(llm, conversations):
    llm.reset_prefix_cache()
    return [llm.chat(messages, SamplingParams(temperature=0, max_tokens=MAX_TOKENS))[0] for messages in conversations]


def tokens_per_step(results):
    return sum(len(result.token_ids) - 1 for result in results) / sum(result.stats.steps for result in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--methods", nargs="+", default=["lookup", "tree"])
    arguments = parser.parse_args()

    print("Method  Workload                 Without  With")
    for method in arguments.methods:
        runs, settings = [], {"method": method, "quantize": arguments.quantize, "draft_tokens": DRAFT_TOKENS}
        for remembers in (False, True):
            with LLM(arguments.model, lookup_memory=remembers, **settings) as llm:
                runs.append({name: answer(llm, conversations) for name, conversations in workloads().items()})
        for name in runs[0]:
            before, after = (run[name] for run in runs)
            if [result.token_ids for result in before] != [result.token_ids for result in after]:
                sys.exit(f"error: the memory changed the text of {name!r} under {method}")
            print(f"{method:6}  {name:23}  {tokens_per_step(before):7.2f}  {tokens_per_step(after):4.2f}", flush=True)


if __name__ == "__main__":
    main()
