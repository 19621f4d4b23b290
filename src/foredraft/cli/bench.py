"""`foredraft bench`: its arguments and its progress."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from foredraft.bench.codec import to_json
from foredraft.bench.settings import MAX_CONCURRENCY, Settings, parse_concurrencies, parse_method, parse_peer
from foredraft.cli import options
from foredraft.cli.progress import show_progress
from foredraft.cli.terminal import notify
from foredraft.data.prompts import BUILT_IN, read_prompts, sample_prompts
from foredraft.errors import ForedraftError
from foredraft.params import check_int

_DEFAULT_METHODS = ("plain", "auto")

_METHOD_HELP = "A method with any settings of its own: chain,draft_tokens=3,name=c3. Repeatable. Default: plain, auto."
_PEER_HELP = "An OpenAI-compatible server: NAME=URL, then ,model=MODEL and ,key_env=VARIABLE if needed. Repeatable."
_CONCURRENCY_HELP = "Conversations in a case, such as 1,16. Default: 1, or with --rate as many as there are prompts."
_RATE_HELP = "Conversations arrive at random, this many a second. Default: those of a case start together."
_TIMELINE_HELP = "Time drafting and verifying, step by step. With --out, also write traces and a picture."

_shared = options.panel("Model")


def bench(
    *,
    method: Annotated[list[str] | None, typer.Option(help=_METHOD_HELP)] = None,
    peer: Annotated[list[str] | None, typer.Option(help=_PEER_HELP)] = None,
    baseline: Annotated[str | None, typer.Option(help="The contender to compare with. Default: the first.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="Text, JSON Lines, JSON or CSV. Default: 16 built in.")] = None,
    limit: Annotated[int | None, typer.Option(help="Use a sample of this many prompts, across categories.")] = None,
    concurrency: Annotated[str | None, typer.Option(help=_CONCURRENCY_HELP)] = None,
    rate: Annotated[float | None, typer.Option(help=_RATE_HELP)] = None,
    repeats: Annotated[int, typer.Option(help="Times to go through the prompts.")] = 1,
    max_tokens: Annotated[int, typer.Option(help="Most tokens in a reply.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(help="For sampling, arrivals and the choice that --limit makes.")] = 0,
    out: Annotated[Path | None, typer.Option(help="A folder for timings, JSON and a plot. Rerun to resume.")] = None,
    timeline: Annotated[bool, typer.Option("--timeline", help=_TIMELINE_HELP)] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")] = False,
    model: Annotated[str | None, _shared(options.MODEL_HELP, "--model", "-m")] = None,
    draft: Annotated[str | None, _shared("The drafter of the methods that use one. Default: a known partner.")] = None,
    draft_tokens: Annotated[int | None, _shared("Fix the depth of every method's draft. Default: adapt it.")] = None,
    acceptance: Annotated[str | None, _shared("match (the default) or rejection, for chain.")] = None,
    overlap: options.Overlap = False,
    quantize: options.Quantize = None,
    max_batch: Annotated[int | None, _shared("Most requests that run at once. Default: the concurrency.")] = None,
    max_context: options.MaxContext = None,
    cache_tokens: options.CacheTokens = None,
    threads: options.Threads = None,
    draft_threads: options.DraftThreads = None,
    device: options.Device = "auto",
    draft_device: options.DraftDevice = None,
    cuda_graphs: options.CudaGraphs = False,
    row_invariant: options.RowInvariant = False,
) -> None:
    """Compare the speed of methods and of other servers, taking turns on the same prompts."""
    shared = {
        "model": model,
        "draft": draft,
        "draft_tokens": draft_tokens,
        "acceptance": acceptance,
        "overlap": overlap or None,
        "quantize": quantize,
        "max_batch": max_batch,
        "max_context": max_context,
        "cache_tokens": cache_tokens,
        "threads": threads,
        "draft_threads": draft_threads,
        "device": device,
        "draft_device": draft_device,
        "cuda_graphs": cuda_graphs or None,
        "row_invariant": row_invariant or None,
    }
    chosen = read_prompts(prompts or BUILT_IN)
    if limit is not None:
        chosen = sample_prompts(chosen, check_int("--limit", limit, 1), seed)
    default_concurrency = 1 if rate is None else min(len(chosen), MAX_CONCURRENCY)
    settings = Settings(
        methods=[parse_method(text, shared) for text in method or (_DEFAULT_METHODS if model else ())],
        peers=[parse_peer(text) for text in peer or ()],
        prompts=chosen,
        concurrencies=[default_concurrency] if concurrency is None else parse_concurrencies(concurrency),
        rate=rate,
        repeats=repeats,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        timeline=timeline,
    )
    baseline = baseline or settings.names[0]
    if baseline not in settings.names:
        raise ForedraftError(f"--baseline {baseline!r} is not a contender; choose from {settings.names}")

    from foredraft.bench.report import report_files
    from foredraft.bench.runner import run_cases
    from foredraft.bench.store import open_store
    from foredraft.bench.summary import summarise
    from foredraft.cli.tables import show_summary

    with tempfile.TemporaryDirectory() as scratch, open_store(out or Path(scratch), settings) as store:
        if store.cases:
            notify(f"note: {out} already holds {len(store.cases)} cases, which are kept")
        with closing(run_cases(settings, store)) as counts:
            show_progress(counts, title="Measuring", unit="case")
        assert store.run
        summary = summarise(store.run, store.cases, baseline)
        files = dict(report_files(settings, store.cases, summary)) if out else {}
        for name, content in files.items():
            store.write(name, content)
    if as_json:
        print(to_json(summary, indent=1))
    else:
        show_summary(summary)
    if out:
        notify(f"Wrote {', '.join(files)} in {out}")
