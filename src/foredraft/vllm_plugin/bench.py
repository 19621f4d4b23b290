"""`python -m foredraft.vllm_plugin.bench`: times vLLM with and without the plugin, on the same cores."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from foredraft.bench.cells import markdown_table, number, percentiles, ratio, same_text, speed
from foredraft.bench.contender import Attempt, Reply, Sampling
from foredraft.bench.store import Case, Run
from foredraft.bench.summary import summarise
from foredraft.bench.worker import Worker
from foredraft.data.prompts import BUILT_IN, Prompt, read_prompts, sample_prompts
from foredraft.errors import ForedraftError
from foredraft.vllm_plugin.settings import PluginSettings
from foredraft.vllm_plugin.support import drafter_arguments

# The engine stays in the worker's process, so its threads and cores are exactly those given. It sends no reports.
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_WARM_UP_TOKENS = 4
_TIMES = ("Tokens/s", "Against plain", "End to end p50, s", "p99", "Per token p50, ms", "p99")


class VllmEngine:
    """A contender that is a `vllm.LLM`. With a `plugin_length`, the plugin drafts up to so many tokens."""

    def __init__(self, arguments: dict[str, Any], plugin_length: int) -> None:
        import vllm

        plugin = drafter_arguments("MineDraft", plugin_length) if plugin_length else {}
        self._llm, self._params = vllm.LLM(**(arguments | plugin)), vllm.SamplingParams
        self.description: dict[str, object] = {}

    def attempt(self, prompts: Sequence[Prompt], delays: Sequence[float], sampling: Sampling) -> Attempt:
        """Submit all prompts at once. vLLM times each reply's first and last tokens; the rest are spread evenly."""
        params = self._params(temperature=sampling.temperature, max_tokens=sampling.max_tokens, ignore_eos=True)
        outputs = self._llm.chat([prompt.opening() for prompt in prompts], params, use_tqdm=False)
        start, replies = min(output.metrics.queued_ts for output in outputs), []
        for output in outputs:
            times, tokens = output.metrics, list(output.outputs[0].token_ids)
            arrivals = np.linspace(times.first_token_ts - start, times.last_token_ts - start, len(tokens)).tolist()
            sent, prompt_tokens = times.queued_ts - start, len(output.prompt_token_ids)
            replies.append([Reply(sent=sent, arrivals=arrivals, text=str(tokens), prompt_tokens=prompt_tokens)])
        return Attempt(replies)

    def counts(self) -> list[int]:
        """Return the totals so far of accepted tokens, draft tokens, overlapped steps and steps."""
        totals = {metric.name: getattr(metric, "value", 0) for metric in self._llm.get_metrics()}
        scheduler = self._llm.llm_engine.engine_core.engine_core.scheduler
        drafts = [totals.get(f"vllm:spec_decode_num_{name}_tokens", 0) for name in ("accepted", "draft")]
        return [*drafts, *(getattr(scheduler, name, 0) for name in ("overlapped_steps", "steps"))]

    def shutdown(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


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
    draft_device: Annotated[str, typer.Option(help="Where the plugin drafts: cpu, cuda or cuda:N.")] = "cpu",
    draft_cores: Annotated[int, typer.Option(min=1, help="How many of the cores a drafter on the CPU takes.")] = 1,
    prompts: Annotated[Path, typer.Option(help="As for foredraft bench.", show_default="16 built in")] = BUILT_IN,
    requests: Annotated[int, typer.Option(min=1, help="In the backlog. Too few prompts are repeated.")] = 16,
    batch: Annotated[int, typer.Option(min=1, help="vLLM's max_num_seqs, for every contender.")] = 8,
    max_tokens: Annotated[int, typer.Option(min=2, help="The length of every reply.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="Times to go through the backlog.")] = 3,
    engine: Annotated[str, typer.Option(help="More arguments for vllm.LLM, as a JSON object.")] = "{}",
) -> None:
    """Print a Markdown table of throughput and latency. vLLM's log goes to standard error."""
    sample = sample_prompts(read_prompts(prompts), requests, seed=0)
    backlog, delays = [sample[index % len(sample)] for index in range(requests)], [0.0] * requests
    shared = {"model": model, "max_num_seqs": batch, "enable_prefix_caching": False, "disable_log_stats": False}
    shared |= _engine_arguments(engine)
    cores = sorted(os.sched_getaffinity(0))
    cores_left = cores[:-draft_cores] if draft_device == "cpu" else cores
    if not cores_left:
        raise ForedraftError(f"--draft-cores must leave the target at least one of the {len(cores)} cores.")
    plugin: dict[str, Any] = {"draft": draft, "device": draft_device, "cores": cores[len(cores_left) :] or None}
    PluginSettings(**plugin)  # This refuses a misspelt device before the first contenders run.
    own_drafter = {"method": "draft_model", "model": draft, "num_speculative_tokens": draft_tokens}
    contenders: dict[str, dict[str, Any]] = {
        "plain": {},
        "draft_model": {"speculative_config": own_drafter},
        "plugin": {"additional_config": {"foredraft": plugin | {"adaptive": True}}},
        "plugin, not adaptive": {"additional_config": {"foredraft": plugin | {"adaptive": False}}},
    }
    cases = [Case(concurrency=requests, repeat=each, prompts=[*range(requests)], attempts={}) for each in range(rounds)]
    drafting = {}
    for name, arguments in contenders.items():  # One at a time, since an engine takes most of a GPU's memory.
        target_cores, length = (cores_left, draft_tokens) if name.startswith("plugin") else (cores, 0)
        with closing(Worker(name, _ENVIRONMENT | {"OMP_NUM_THREADS": str(len(target_cores))})) as worker:
            os.sched_setaffinity(worker.process.pid, target_cores)
            worker.load("foredraft.vllm_plugin.bench:VllmEngine", shared | arguments, length)
            worker.attempt(backlog, delays, Sampling(_WARM_UP_TOKENS, temperature=0, seed=0))
            before = worker.call("counts")
            for case in cases:
                case.attempts[name] = worker.attempt(backlog, delays, Sampling(max_tokens, temperature=0, seed=0))
            accepted, drafted, overlapped, steps = np.subtract(worker.call("counts"), before)
            worker.call("shutdown")
        shares = (accepted / drafted if drafted else None, overlapped / steps if steps else None)
        drafting[name] = [number(share, ".0%") for share in shares]
    settings = {"prompts": list(map(vars, backlog)), "rate": None}
    run = Run(machine={}, settings=settings, contenders={name: {} for name in contenders}, skipped=[None] * requests)
    rows = []
    for row in summarise(run, cases, "plain").rows:
        latencies = *percentiles(row.end_to_end, ".1f"), *percentiles(row.per_token, ".0f", 1e3)
        throughput = speed(row.throughput), ratio(row.throughput)
        rows.append([row.contender, *throughput, *latencies, *drafting[row.contender], same_text(row)])
    print(markdown_table(["Contender", *_TIMES, "Acceptance rate", "Steps overlapped", "Same text"], rows))


if __name__ == "__main__":
    try:
        app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
        app.command()(bench)
        app()
    except ForedraftError as error:
        sys.exit(str(error))
