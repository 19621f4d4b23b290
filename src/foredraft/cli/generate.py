"""`foredraft generate`: answer one prompt, or a file of them."""

import json
import select
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from foredraft.cli.batch import Answer, Job
from foredraft.cli.options import (
    ModelLoader,
    System,
    model_options,
    option_groups,
    panel,
    sampling_options,
    template_options,
)
from foredraft.cli.out_file import OutFile, open_out
from foredraft.cli.replies import figures, show_prefill, show_stream
from foredraft.cli.terminal import check_decoded, notify, write
from foredraft.data.prompts import Prompt, Row, open_prompts
from foredraft.data.templates import PromptTemplate
from foredraft.data.text import decode_text
from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams

_IDLE_SECONDS = 1.0  # Beside a prompt, standard input that is silent for this long is taken to be idle.
_STDIN_HELP = "Wait for standard input, or ignore it. Default: use what arrives within a second."
_TEMPLATE_HELP = "Make each prompt from columns, as in 'Translate into {language}: {text}'."

_batch, _output = panel("A file of prompts"), panel("Output")


@option_groups(model=model_options, params=sampling_options, template=template_options)
def generate(
    *,
    prompt: Annotated[str | None, typer.Argument(help="The prompt. Piped text goes before it.")] = None,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    stdin: Annotated[bool | None, typer.Option(help=_STDIN_HELP)] = None,
    prompts: Annotated[Path | None, _batch("A text, JSON Lines, JSON or CSV file of prompts.")] = None,
    out: Annotated[Path | None, _batch("A JSON Lines file for the results. Rerun the command to resume.")] = None,
    column: Annotated[str | None, _batch("The column or field that holds the prompt.")] = None,
    prompt_template: Annotated[str | None, _batch(_TEMPLATE_HELP)] = None,
    as_json: Annotated[bool, _output("Write each result as one line of JSON.", "--json")] = False,
    n: Annotated[int, _output("The number of samples of each prompt.", "--n", "-n")] = 1,
    logprobs: Annotated[int | None, _output("In JSON, give log-probabilities and this many top tokens.")] = None,
    prompt_logprobs: Annotated[int | None, _output("The same for the prompt's tokens.")] = None,
    model: ModelLoader,
    params: SamplingParams,
    template: dict[str, Any],
) -> None:
    """Answer a prompt, or a file of prompts. Text goes to standard output and figures to standard error.

    \b
    foredraft generate -m HuggingFaceTB/SmolLM2-1.7B-Instruct "Why is the sky blue?"
    cat report.txt | foredraft generate -m MODEL "Summarise this."
    foredraft generate -m MODEL --prompts reviews.csv --column review --out answers.jsonl
    """
    params = replace(params, n=n, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
    if (logprobs, prompt_logprobs) != (None, None) and not (as_json or out):
        raise ForedraftError("only JSON output shows --logprobs and --prompt-logprobs; add --json")
    if prompt is not None and prompts is not None:
        raise ForedraftError("there is both a prompt and --prompts; give one of them")
    if raw and (system is not None or template):
        raise ForedraftError("--raw skips the chat template; leave out --system and the --chat-template options")
    columns = _columns(column, prompt_template, has_file=prompts is not None)
    system = system and check_decoded("--system", system)

    with ExitStack() as stack:
        single = [] if prompts else [Row(Prompt((_read_prompt(prompt, stdin),)), None)]
        source = stack.enter_context(open_prompts(prompts, columns)) if prompts else single

        def rows() -> Iterator[Row]:
            return (
                row if system is None else row._replace(prompt=replace(row.prompt, system=system)) for row in source
            )

        total = _count(rows(), raw)
        settings = [model.arguments["model"], model.arguments["quantize"], params, raw, template]
        if (kv_cache_dtype := model.arguments["kv_cache_dtype"]) != "fp16":  # Files from before the option resume.
            settings.append(kv_cache_dtype)
        file = stack.enter_context(open_out(out, settings)) if out else None
        if (done := file.resume(rows(), n) if file else 0) == total:
            return notify(f"All {total} prompts are answered already in {out}.")

        job = Job(stack.enter_context(model.load()), params, raw, template)
        if single and n == 1 and not (as_json or out):
            return show_stream(
                job.runtime.stream(job.input(next(rows()).prompt), params, **template, on_prefill=show_prefill), []
            )
        answers = stack.enter_context(closing(job.answer_all(rows, done)))
        _write_all(answers, file, as_json, done, total)


def _write_all(answers: Iterator[Answer], file: OutFile | None, as_json: bool, done: int, total: int) -> None:
    """Progress is shown unless the results themselves appear on the terminal, or figures follow each of them."""
    show: Callable[[Answer], None] = file.add if file else _show_json if as_json else _show_text

    def counts() -> Generator[tuple[int, int], None, None]:
        yield done, total
        for answer in answers:
            show(answer)
            yield answer.number + 1, total

    if file or (as_json and sys.stderr.isatty() and not sys.stdout.isatty()):
        from foredraft.cli.progress import show_progress

        show_progress(counts(), title="Answering", unit="prompt", line_seconds=10)
    else:
        for _ in counts():
            pass


def _show_json(answer: Answer) -> None:
    write("".join(json.dumps(record) + "\n" for record in answer.records()))


def _show_text(answer: Answer) -> None:
    for turn, samples in enumerate(answer.turns):
        for result in samples:
            gap = "\n" if answer.number or turn or result.index else ""
            write(f"{gap}{result.text}\n")
            notify(f"prompt {answer.number + 1}, turn {turn + 1}, sample {result.index + 1} {figures(result)}")


def _columns(column: str | None, template: str | None, *, has_file: bool) -> PromptTemplate | None:
    if column is None and template is None:
        return None
    if not has_file or None not in (column, template):
        raise ForedraftError("--column or --prompt-template goes with --prompts; give that file, and one of the two")
    if column is not None:
        return PromptTemplate([("", check_decoded("--column", column))])
    return PromptTemplate.parse(check_decoded("--prompt-template", template or ""))


def _read_prompt(argument: str | None, stdin: bool | None) -> str:
    if argument is None and not stdin and (stdin is False or (sys.stdin and sys.stdin.isatty())):
        raise ForedraftError("there is no prompt; give one as an argument, on standard input or with --prompts")
    is_alone, piped = argument in (None, "-"), ""
    if sys.stdin and (is_alone or stdin or (stdin is None and _has_input())):
        piped = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    parts = [part for part in (piped, "" if is_alone else argument) if part and part.strip()]
    if not parts:
        raise ForedraftError("the prompt is empty; give some text as an argument or on standard input")
    return check_decoded("the prompt", "\n\n".join(parts))


def _has_input() -> bool:
    """A parent process may leave standard input open and never write to it, so the wait is limited."""
    with suppress(OSError, ValueError):
        if not sys.stdin.isatty():
            if select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
                return True
            notify(
                "note: standard input is silent, so it is left out; --stdin waits for it, and --no-stdin does not look"
            )
    return False


def _count(rows: Iterator[Row], raw: bool) -> int:
    """Read all the prompts, so that a fault of the file shows before the model loads."""
    number = 0
    for number, (prompt, _) in enumerate(rows, 1):
        if raw and (len(prompt.turns) > 1 or prompt.system or prompt.history):
            raise ForedraftError(f"prompt {number} is a conversation, which needs the chat template; leave out --raw")
    return number
