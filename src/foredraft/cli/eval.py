"""`foredraft eval`: its options."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from foredraft.bench.settings import check_names, parse_method
from foredraft.cli import options
from foredraft.cli.progress import show_progress
from foredraft.cli.terminal import exit_on_ctrl_c, notify
from foredraft.errors import needing_extra
from foredraft.evaluation.settings import TASKS, EvalSettings, parse_tasks

_DEFAULT_METHODS = ("plain", "smc")
_METHOD_HELP = "A method with any settings of its own: smc,particles=8,name=smc8. Repeatable. Default: plain, smc."
_TASK_HELP = f"{', '.join(TASKS)}: from the hub, or as NAME=FILE from a local copy. Repeatable. Default: gsm8k."
_CODE_HELP = "Run the code that the model writes for humaneval, in a child process with limits on time and memory."

_model = options.panel("Model")
_method = options.panel(options.METHODS_PANEL)


def evaluate(
    context: typer.Context,
    *,
    method: Annotated[list[str] | None, typer.Option(help=_METHOD_HELP)] = None,
    baseline: Annotated[str | None, typer.Option(help="The contender to compare with. Default: the first.")] = None,
    task: Annotated[list[str] | None, typer.Option(help=_TASK_HELP)] = None,
    limit: Annotated[int | None, typer.Option(help="Use only the first so many questions of each task.")] = None,
    shots: Annotated[int, typer.Option(help="Worked examples before each gsm8k question, up to 8.")] = 0,
    timed: Annotated[int, typer.Option(help="How many questions of each task are answered alone, for speed.")] = 10,
    concurrency: Annotated[int, typer.Option(help="How many of the others are answered at once.")] = 16,
    max_tokens: Annotated[int, typer.Option(help="Most tokens in a reply.")] = 512,
    temperature: Annotated[float, typer.Option(help="0 is greedy, which every method decodes exactly.")] = 0.7,
    seed: Annotated[int, typer.Option(help="The first question's seed. The others count up from it.")] = 0,
    run_code: Annotated[bool, typer.Option("--allow-code-execution", help=_CODE_HELP)] = False,
    out: Annotated[Path | None, typer.Option(help="A folder for replies, JSON and a plot. Rerun to resume.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")] = False,
    model: options.Model,
    draft: Annotated[str | None, _method("The drafter of the methods that use one. Default: a known one.")] = None,
    draft_tokens: Annotated[int | None, _method("Fix the depth of every method's draft.")] = None,
    quantize: options.Quantize = None,
    max_context: options.MaxContext = None,
    cache_tokens: options.CacheTokens = None,
    kv_cache_dtype: options.KVCacheDType = None,
    threads: options.Threads = None,
    device: options.Device = "auto",
    cuda_graphs: options.CudaGraphs = None,
    row_invariant: options.RowInvariant = None,
    chat_template_kwargs: Annotated[str | None, _model("The template's variables.", metavar="JSON")] = None,
) -> None:
    """Measure the accuracy and the speed of methods side by side, on lm-eval's tasks.

    \b
    foredraft eval -m HuggingFaceTB/SmolLM2-1.7B-Instruct --limit 100
    foredraft eval -m MODEL --task ifeval --method plain --method smc --out scores
    """
    methods = [parse_method(text, context.params) for text in method or _DEFAULT_METHODS]
    template = options.template_options(chat_template_kwargs=chat_template_kwargs)
    settings = EvalSettings(
        methods=methods,
        baseline=check_names([spec.name for spec in methods], baseline),
        tasks=parse_tasks(task or ["gsm8k"]),
        limit=limit,
        shots=shots,
        timed=timed,
        concurrency=concurrency,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        chat_template_kwargs=template.get("chat_template_kwargs"),
        run_code=run_code,
    )
    with exit_on_ctrl_c(), needing_extra("eval", "eval"):
        from foredraft.cli.tables import show_scores
        from foredraft.data.journal import to_json
        from foredraft.evaluation import run

    with tempfile.TemporaryDirectory() as scratch:
        scores = run.evaluate(settings, out or Path(scratch), partial(show_progress, title="Answering", unit="reply"))
    if as_json:
        print(to_json(scores, indent=1))
    else:
        show_scores(scores)
    if out:
        notify(f"Wrote {run.SCORES} and {run.PLOT} in {out}")
