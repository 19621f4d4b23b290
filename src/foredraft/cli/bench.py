"""`foredraft bench`: its options, and the files and tables that it writes."""

import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from foredraft.bench.settings import BenchSettings, check_names, parse_concurrencies, parse_method, parse_peer
from foredraft.cli import options
from foredraft.cli.progress import show_progress
from foredraft.cli.terminal import notify
from foredraft.data.files import locked, write_bytes
from foredraft.data.prompts import BUILT_IN, read_prompts, sample_prompts
from foredraft.params import check_int

_DEFAULT_METHODS = ("plain", "auto")

_METHOD_HELP = "A method, or your drafter as file.py:Class, then any ,KEY=VALUE. Repeatable. Default: plain, auto."
_PEER_HELP = "An OpenAI-compatible server: NAME=URL, then ,model=MODEL and ,key_env=VARIABLE if needed. Repeatable."
_CONCURRENCY_HELP = "Conversations in a case, such as 1,16. Default: 1, or with --rate as many as there are prompts."
_RATE_HELP = "Conversations arrive at random, this many a second. Default: those of a case start together."
_TIMELINE_HELP = "Time drafting and verifying, step by step. With --out, also write traces and a picture."

_shared = options.panel("Model")
_method = options.panel(options.METHODS_PANEL)


def bench(
    context: typer.Context,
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
    model: Annotated[str | None, typer.Option("--model", "-m", help=options.MODEL_HELP)] = None,
    draft: Annotated[str | None, _method("The drafter of the methods that use one. Default: a known one.")] = None,
    draft_tokens: Annotated[int | None, _method("Fix the depth of every method's draft. Default: adapt it.")] = None,
    acceptance: Annotated[str | None, _method("match (the default) or rejection, for chain.")] = None,
    overlap: options.Overlap = False,
    quantize: options.Quantize = None,
    max_batch: Annotated[int | None, _shared("Most requests that run at once. Default: the concurrency.")] = None,
    max_context: options.MaxContext = None,
    cache_tokens: options.CacheTokens = None,
    kv_cache_dtype: options.KVCacheDType = None,
    threads: options.Threads = None,
    draft_threads: options.DraftThreads = None,
    device: options.Device = "auto",
    draft_device: options.DraftDevice = None,
    cuda_graphs: options.CudaGraphs = None,
    row_invariant: options.RowInvariant = None,
) -> None:
    """Compare the speed of methods and of other servers, taking turns on the same prompts.

    \b
    foredraft bench -m HuggingFaceTB/SmolLM2-1.7B-Instruct
    foredraft bench -m MODEL --method auto --peer llama=http://127.0.0.1:8080
    """
    chosen = read_prompts(prompts or BUILT_IN)
    if limit is not None:
        chosen = sample_prompts(chosen, check_int("--limit", limit, 1), seed)
    settings = BenchSettings(
        methods=[parse_method(text, context.params) for text in method or (_DEFAULT_METHODS if model else ())],
        peers=[parse_peer(text) for text in peer or ()],
        prompts=chosen,
        concurrencies=parse_concurrencies(concurrency, default=1 if rate is None else len(chosen)),
        rate=rate,
        repeats=repeats,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        timeline=timeline,
    )
    baseline = check_names(settings.names, baseline)

    from foredraft.bench import plots, runner, store, summary
    from foredraft.bench.timeline import chrome_trace
    from foredraft.cli.tables import show_summary
    from foredraft.data.journal import to_json

    with tempfile.TemporaryDirectory() as scratch, locked(folder := out or Path(scratch)):
        stored = store.Store(folder, settings)
        if cases := stored.cases.records:
            notify(f"note: {out} already holds {len(cases)} cases, which are kept")
        show_progress(runner.run_cases(stored), title="Measuring", unit="case")
        assert stored.run
        results = summary.summarise(stored.run, cases, baseline)
        if out:
            files = {store.RESULTS: to_json(results, indent=1).encode(), store.PLOT: plots.draw_summary(results)}
            if timeline:
                names = [spec.name for spec in settings.methods]
                for number, name in enumerate(names, 1):
                    safe_name = re.sub(r"\W+", "-", name[:40], flags=re.ASCII)
                    files[f"timeline-{number}-{safe_name}.json"] = chrome_trace(cases, name)
                files[store.TIMELINE] = plots.draw_timeline(cases, names)
            for name, content in files.items():
                write_bytes(out / name, content)
            notify(f"Wrote {', '.join(files)} in {out}")
    if as_json:
        print(to_json(results, indent=1))
    else:
        show_summary(results)
