"""`python -m foredraft.vllm_plugin.bench`: vLLM alone and with the plugin, on one backlog and the same cores."""

import json
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from foredraft.data.prompts import BUILT_IN, Message, read_prompts, sample_prompts
from foredraft.errors import ForedraftError
from foredraft.vllm_plugin.support import drafter_arguments

# One process for each engine, so that its threads and cores are exactly those given. Nothing leaves the machine.
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_WARM_UP_TOKENS = 4
_COLUMNS = (
    "Contender",
    "Tokens/s (range)",
    "Against plain",
    "Latency p50, s",
    "Latency p99, s",
    "Between tokens p50, ms",
    "Drafts kept",
    "Steps overlapped",
    "Same text",
)


@dataclass(frozen=True)
class Contender:
    name: str
    cores: list[int]
    """The target's."""
    arguments: dict[str, Any]
    plugin_length: int = 0
    """The plugin's longest draft, if it is used. Its other arguments depend on vLLM's version."""


@dataclass(frozen=True)
class Outcome:
    rates: list[float]
    """Tokens a second, in each round."""
    latencies: list[float]
    token_gaps: list[float]
    """Each request's mean."""
    replies: list[list[int]]
    kept: int
    drafted: int
    overlapped_share: float | None


def contenders(draft: str, length: int, cores: list[int], draft_cores: int) -> list[Contender]:
    if draft_cores >= len(cores):
        raise ForedraftError(f"--draft-cores must leave the target at least one of the {len(cores)} cores.")

    def plugin(name: str, *, adaptive: bool) -> Contender:
        settings = {"draft": draft, "cores": cores[-draft_cores:], "adaptive": adaptive}
        return Contender(name, cores[:-draft_cores], {"additional_config": {"foredraft": settings}}, length)

    own = {"method": "draft_model", "model": draft, "num_speculative_tokens": length}
    return [
        Contender("plain", cores, {}),
        Contender("draft_model", cores, {"speculative_config": own}),
        plugin("plugin", adaptive=True),
        plugin("plugin, not adaptive", adaptive=False),
    ]


def measure(
    contender: Contender, engine: dict[str, Any], conversations: list[list[Message]], max_tokens: int, rounds: int
) -> Outcome:
    """Runs in a fresh process, because threads are set up when PyTorch is imported."""
    os.sched_setaffinity(0, contender.cores)
    os.environ.update(_ENVIRONMENT | {"OMP_NUM_THREADS": str(len(contender.cores))})
    import vllm

    plugin = drafter_arguments("MineDraft", contender.plugin_length) if contender.plugin_length else {}
    llm = vllm.LLM(**(engine | contender.arguments | plugin))

    def run(tokens: int) -> Any:
        params = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return llm.chat(conversations, params, use_tqdm=False)

    def counts() -> list[int]:
        totals = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        return [
            *(totals.get(f"vllm:spec_decode_num_{name}_tokens", 0) for name in ("accepted", "draft")),
            *(getattr(scheduler, name, 0) for name in ("overlapped_steps", "steps")),
        ]

    run(_WARM_UP_TOKENS)
    before, rates, outputs = counts(), [], []
    for _ in range(rounds):
        started = time.perf_counter()
        outputs += run(max_tokens)
        rates.append(len(conversations) * max_tokens / (time.perf_counter() - started))
    kept, drafted, overlapped, steps = (now - then for now, then in zip(counts(), before, strict=True))
    llm.llm_engine.engine_core.shutdown()
    times = [output.metrics for output in outputs]
    return Outcome(
        rates=rates,
        latencies=[each.last_token_ts - each.queued_ts for each in times],
        token_gaps=[(each.last_token_ts - each.first_token_ts) / (max_tokens - 1) for each in times],
        replies=[list(output.outputs[0].token_ids) for output in outputs],
        kept=kept,
        drafted=drafted,
        overlapped_share=overlapped / steps if steps else None,
    )


def cells(outcome: Outcome, plain: Outcome) -> list[str]:
    rate, latencies = statistics.median(outcome.rates), sorted(outcome.latencies)
    same = sum(ours == theirs for ours, theirs in zip(outcome.replies, plain.replies, strict=True))
    return [
        f"{rate:.1f} ({min(outcome.rates):.1f}-{max(outcome.rates):.1f})",
        f"{rate / statistics.median(plain.rates):.2f}x",
        f"{statistics.median(latencies):.1f}",
        f"{latencies[int(0.99 * len(latencies))]:.1f}",
        f"{1000 * statistics.median(outcome.token_gaps):.0f}",
        f"{outcome.kept / outcome.drafted:.0%} of {outcome.drafted}" if outcome.drafted else "-",
        "-" if outcome.overlapped_share is None else f"{outcome.overlapped_share:.0%}",
        f"{same} of {len(plain.replies)}",
    ]


def _engine_arguments(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise ForedraftError('--engine must be a JSON object such as {"enforce_eager": true}.') from None


def bench(
    *,
    model: Annotated[str, typer.Option(help="The target.")] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    draft: Annotated[str, typer.Option(help="The drafter.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    draft_tokens: Annotated[int, typer.Option(min=1, help="vLLM's num_speculative_tokens.")] = 3,
    draft_cores: Annotated[int, typer.Option(min=1, help="How many of the cores the plugin's drafter takes.")] = 1,
    prompts: Annotated[Path, typer.Option(help="As for foredraft bench.", show_default="16 built in")] = BUILT_IN,
    requests: Annotated[int, typer.Option(min=1, help="In the backlog. Too few prompts are repeated.")] = 16,
    batch: Annotated[int, typer.Option(min=1, help="vLLM's max_num_seqs, for every contender.")] = 8,
    max_tokens: Annotated[int, typer.Option(min=2, help="The length of every reply.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="Times to go through the backlog.")] = 3,
    engine: Annotated[str, typer.Option(help="More arguments for vllm.LLM, as a JSON object.")] = "{}",
) -> None:
    """Print a Markdown table of throughput and latency. vLLM's log goes to standard error."""
    sample = sample_prompts(read_prompts(prompts), requests, seed=0)
    conversations = [sample[index % len(sample)].opening() for index in range(requests)]
    shared = {"model": model, "max_num_seqs": batch, "enable_prefix_caching": False, "disable_log_stats": False}
    shared |= _engine_arguments(engine)
    outcomes = {}
    for contender in contenders(draft, draft_tokens, sorted(os.sched_getaffinity(0)), draft_cores):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            outcomes[contender.name] = process.submit(
                measure, contender, shared, conversations, max_tokens, rounds
            ).result()
    rows = ([name, *cells(outcome, outcomes["plain"])] for name, outcome in outcomes.items())
    for row in (_COLUMNS, ["---"] * len(_COLUMNS), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    try:
        app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
        app.command()(bench)
        app()
    except ForedraftError as error:
        sys.exit(str(error))
