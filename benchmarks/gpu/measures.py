"""What the cases do. Each function runs in the worker process, and yields its figures as it gets them.

The two engines take turns and never hold the card together, so that a model which fills it can still be compared.
"""

import gc
import logging
import os
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.internals import planned_bytes, tree_seconds
from benchmarks.gpu.llama_cpp import LlamaCpp
from benchmarks.gpu.sizes import Sizes, Workload
from benchmarks.random_gguf import FIRST_WORD
from foredraft import LLM, ForedraftError, Result, SamplingParams, SMCParams
from foredraft.data.prompts import BUILT_IN, read_prompts

Figures = dict[str, float | str]

TREE_ROWS = (16, 32)
REAL_METHODS = ("plain", "auto", "dflash", "d2sd", "flexdraft")
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_LAST_PROMPT_WORD = 900  # Every model has the words up to this one.
_SPARE_TOKENS = 64  # The cache has this much more room for each request, for its draft and its partly filled page.
_DRAFT_TOKENS = 8192  # A small batch has larger drafts, which share this much room.
_CHAT_TOKENS = 1024  # No built-in prompt is longer.


@dataclass(frozen=True, kw_only=True)
class Bench:
    """What all cases share."""

    device: str
    sizes: Sizes
    folder: Path
    """Where the random models are."""
    real_model: str
    peer: LlamaCpp | None

    def load(self, model: Path | str, work: Workload, *, spare: int = _SPARE_TOKENS, **settings: object) -> LLM:
        """Load a model with just enough cache for this workload."""
        room = {"max_batch": work.requests, "cache_tokens": work.tokens + work.requests * spare}
        return LLM(model, device=self.device, cuda_graphs=not _INTERPRETED, lookup_memory=False, **room, **settings)


class Run(NamedTuple):
    seconds: float
    results: list[Result]

    @property
    def prefill(self) -> float:
        """The first request's tokens a second."""
        stats = self.results[0].stats
        return stats.prompt_tokens / stats.prefill_seconds

    @property
    def decode(self) -> float:
        """The median request's tokens a second."""
        return statistics.median((len(each.token_ids) - 1) / each.stats.decode_seconds for each in self._decoded)

    @property
    def step_seconds(self) -> float:
        return statistics.median(each.stats.decode_seconds / each.stats.steps for each in self._decoded)

    @property
    def tokens_per_step(self) -> float:
        return statistics.mean(each.stats.tokens_per_step for each in self._decoded)

    @property
    def _decoded(self) -> list[Result]:
        return [result for result in self.results if result.stats.steps]


def describe(bench: Bench) -> Iterator[Figures]:
    """The hardware and the versions, as a sentence. Only figures that share it are shown together."""
    versions = [f"foredraft {version('foredraft')}", f"PyTorch {torch.__version__}"]
    if bench.device == "cpu":
        hardware = "The CPU"
    elif _INTERPRETED:
        hardware = "Triton's interpreter"
    elif torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        hardware = f"{card.name} ({card.total_memory / 2**30:.0f} GiB)"
        versions.append(f"Triton {version('triton')}")
    else:
        raise ForedraftError("PyTorch finds no NVIDIA GPU; to rehearse without one, give --tiny --device cpu.")
    if bench.peer:
        versions.append(f"llama.cpp {bench.peer.version()}")
    yield {"machine": f"{hardware}, with {', '.join(versions)}."}


def speed(bench: Bench, file: str, *, counts: bool, trees: bool = False) -> Iterator[Figures]:
    """One request's plain decoding and prefill, as llama-bench measures them, and the memory that they take."""
    path, work, runs = bench.folder / file, bench.sizes.short, bench.sizes.runs
    _release_memory()
    before = torch.cuda.memory_allocated()
    with bench.load(path, work, method="plain") as llm:
        allocated = torch.cuda.memory_allocated() - before
        decodes = _time(llm, _random_prompts(1, 1), work.reply, runs, counts=counts)
        prefills = _time(llm, _random_prompts(1, work.prompt), 1, runs, counts=counts)
        yield {"decode": max(run.decode for run in decodes), "prefill": max(run.prefill for run in prefills)}
        yield {"planned": planned_bytes(llm, path), "allocated": allocated, "peak": torch.cuda.max_memory_reserved()}
        if trees:
            passes = tree_seconds(llm, work.prompt, (1, *TREE_ROWS), bench.sizes.pass_runs)
            yield {f"tree {rows}": passes[rows] / passes[1] for rows in TREE_ROWS}
    if bench.peer:
        _release_memory()
        yield _of_peer(bench.peer.speeds(path, work, runs))


def serve(
    bench: Bench, file: str, work: Workload, *, kv_cache_dtype: str = "fp16", row_invariant: bool = True
) -> Iterator[Figures]:
    """Requests that arrive together. The peer has no `row_invariant`, so it is timed only beside our default."""
    path, runs = bench.folder / file, bench.sizes.runs
    with bench.load(path, work, method="plain", kv_cache_dtype=kv_cache_dtype, row_invariant=row_invariant) as llm:
        timed = _time(llm, _random_prompts(work.requests, work.prompt), work.reply, runs)
    yield {
        "prefill": max(run.prefill for run in timed),
        "decode": max(run.decode for run in timed),
        "seconds": min(run.seconds for run in timed),
    }
    if bench.peer and row_invariant:
        _release_memory()
        yield _of_peer(bench.peer.serve(path, work, runs, kv_cache_dtype))


def steps(
    bench: Bench,
    file: str,
    draft: str | None = None,
    *,
    method: str,
    batches: tuple[int, ...],
    reply: int,
    draft_tokens: int | None = None,
    smc: SMCParams | None = None,
    presence_penalty: float = 0.0,
) -> Iterator[Figures]:
    """A method's step at each batch size."""
    prompts = _random_prompts(max(batches), bench.sizes.step_prompt)
    if method == "lookup":
        prompts = [_prompt_to_copy(prompt[0], reply) for prompt in prompts]
    logging.getLogger("foredraft").addFilter(_is_not_about_acceptance)
    settings = {"method": method, "draft": draft and bench.folder / draft, "draft_tokens": draft_tokens}
    work = Workload(len(prompts), len(prompts[0]), reply)
    spare = max(_SPARE_TOKENS, _DRAFT_TOKENS // work.requests)
    with bench.load(bench.folder / file, work, spare=spare, **settings) as llm:
        for batch in batches:
            sampling = {"smc": smc, "presence_penalty": presence_penalty}
            timed = _time(llm, prompts[:batch], reply, bench.sizes.runs, counts=not smc, **sampling)
            best = min(timed, key=lambda run: run.seconds)
            if draft_tokens and not any(result.stats.drafted for result in best.results):
                raise ForedraftError(f"Nothing was drafted for a batch of {batch}, so the step was a plain one.")
            yield {f"step {batch}": best.step_seconds, f"tokens {batch}": best.tokens_per_step}


def same_text(bench: Bench) -> Iterator[Figures]:
    """With real weights, how many greedy replies of each method equal those that `plain` gives one at a time."""
    chats = [prompt.opening() for prompt in read_prompts(BUILT_IN)[: bench.sizes.chats]]
    params, expected = SamplingParams(temperature=0, max_tokens=bench.sizes.chat_reply), None
    for method in REAL_METHODS:
        with bench.load(bench.real_model, Workload(len(chats), _CHAT_TOKENS, params.max_tokens), method=method) as llm:
            started = time.perf_counter()
            alone = [llm.chat(chat, params)[0] for chat in chats]
            run = Run(time.perf_counter() - started, alone)
            llm.reset_prefix_cache()
            batched = llm.chat(chats, params)
        expected = expected or alone
        yield {
            f"{method} alone": _count_equal(alone, expected),
            f"{method} batched": _count_equal(batched, expected),
            f"{method} decode": run.decode,
            f"{method} tokens": run.tokens_per_step,
        }


def tiles(bench: Bench, *, tiny: bool) -> Iterator[Figures]:
    from benchmarks.gpu.tiles import sweep  # A run on the CPU needs no Triton.

    _release_memory()
    yield {"table": "\n".join(sweep(bench.device, tiny=tiny, seconds=bench.sizes.sweep_seconds))}


def _time(
    llm: LLM, prompts: list[list[int]], reply: int, runs: int, *, counts: bool = True, **sampling: Any
) -> list[Run]:
    """Requests are greedy, except under SMC-SD. If the replies should count upwards, a wrong one is an error."""
    temperature = 1 if sampling.get("smc") else 0
    params = SamplingParams(max_tokens=reply, ignore_eos=True, temperature=temperature, seed=0, **sampling)
    counted = [list(range(prompt[-1] + 1, prompt[-1] + 1 + reply)) for prompt in prompts]
    timed = []
    for _ in range(runs):
        llm.reset_prefix_cache()
        started = time.perf_counter()
        results = llm.generate(prompts, params)
        timed.append(Run(time.perf_counter() - started, results))
        if counts and [result.token_ids for result in results] != counted:
            raise ForedraftError("The model did not write the tokens that its weights dictate.")
    return timed


def _random_prompts(count: int, length: int) -> list[list[int]]:
    choices = random.Random(0).choices
    return [choices(range(FIRST_WORD, _LAST_PROMPT_WORD), k=length) for _ in range(count)]


def _prompt_to_copy(first: int, reply: int) -> list[int]:
    """The target counts upwards, so this prompt holds the whole reply, and then begins it again."""
    return [*range(first, first + 4 + reply), *range(first, first + 4)]


def _count_equal(results: list[Result], expected: list[Result]) -> int:
    return sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(results, expected, strict=True))


def _is_not_about_acceptance(record: logging.LogRecord) -> bool:
    """The engine warns that the random drafters are hardly ever right, which is no news."""
    return "predicted the next token" not in str(record.msg)


def _of_peer(figures: dict[str, float]) -> Figures:
    return {f"peer {name}": value for name, value in figures.items()}


def _release_memory() -> None:
    """Give the memory of closed models back to the driver, and forget its peak."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
