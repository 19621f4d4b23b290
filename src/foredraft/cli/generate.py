"""`foredraft generate`: answer one prompt, or a file of them."""

import errno
import os
import select
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.batch import Answer, Job, json_line
from foredraft.cli.options import (
    ModelLoader,
    System,
    model_options,
    option_groups,
    panel,
    sampling_options,
    template_options,
)
from foredraft.cli.replies import figures, settings_in_use, show_prefill, show_stream
from foredraft.cli.terminal import check_decoded, exit_on_ctrl_c, notify, write
from foredraft.data.prompts import Prompt, Row, open_prompts
from foredraft.data.templates import PromptTemplate
from foredraft.data.text import MAX_TEXT_BYTES, decode_text
from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams

if TYPE_CHECKING:
    from foredraft.cli.out_file import OutFile

_SILENT_SECONDS = 2.0  # After so long, the user is told what the command is waiting for.
_STDIN_HELP = "Whether to put standard input before the prompt. Default: unless it is a terminal."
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
    if stdin and prompts is not None:
        raise ForedraftError("there is both --stdin and --prompts; to pipe in the prompts, use --prompts /dev/stdin")
    if raw and (system is not None or template):
        raise ForedraftError("--raw skips the chat template; leave out --system and the template's options")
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
        file = None
        if out:
            with exit_on_ctrl_c():
                from foredraft.cli.out_file import open_out
            file = stack.enter_context(open_out(out, model.config, params, [raw, template]))
        if (done := file.resume(rows()) if file else 0) == total:
            return notify(f"All {total} prompts are answered already in {out}.")

        runtime = stack.enter_context(model.load(everyday=not (file and file.is_from_0_1)))
        job = Job(runtime, params, raw, template)
        if file:
            file.begin(runtime.engine.target.backend.device)
        elif single and n == 1 and not as_json:
            pieces = runtime.stream(job.input(next(rows()).prompt), params, **template, on_prefill=show_prefill)
            if result := show_stream(pieces, []):
                notify(figures(result, settings_in_use(runtime, params)))
            return None
        answers = stack.enter_context(closing(job.answer_all(rows, done)))
        _write_all(answers, file, as_json, done, total)


def _write_all(answers: Iterator[Answer], file: "OutFile | None", as_json: bool, done: int, total: int) -> None:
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
    write("".join(json_line(record) + "\n" for record in answer.records()))


def _show_text(answer: Answer) -> None:
    for turn, samples in enumerate(answer.turns):
        for result in samples:
            gap = "\n" if answer.number or turn or result.index else ""
            write(f"{gap}{result.text}\n")
            place = f"prompt {answer.number + 1}, turn {turn + 1}, sample {result.index + 1}"
            notify(f"{place} {figures(result, answer.settings)}")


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
    if sys.stdin and sys.stdin.readable() and (is_alone or stdin or (stdin is None and not sys.stdin.isatty())):
        piped = _read_stdin(beside_argument=not is_alone)
    parts = [part for part in (piped, "" if is_alone else argument) if part and part.strip()]
    if not parts:
        raise ForedraftError("the prompt is empty; give some text as an argument or on standard input")
    return check_decoded("the prompt", "\n\n".join(parts))


def _read_stdin(*, beside_argument: bool) -> str:
    """Read to the end, however long that takes. Beside an argument, the user may not have meant to give any."""
    with suppress(OSError, ValueError):
        os.set_blocking(sys.stdin.fileno(), True)  # Otherwise a read would end at the producer's first pause.
        if beside_argument and not select.select([sys.stdin], [], [], _SILENT_SECONDS)[0]:
            notify("note: waiting for standard input; --no-stdin leaves it out")
    try:
        data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup leaves a standard input that cannot be read.
            raise
        return ""
    text = decode_text(data, "standard input")
    if beside_argument and data:
        notify(f"note: {len(data):,} bytes of standard input go before the prompt; --no-stdin leaves them unread")
    return text.removesuffix("\n")


def _count(rows: Iterator[Row], raw: bool) -> int:
    """Read all the prompts, so that a fault of the file shows before the model loads."""
    number = 0
    for number, (prompt, _) in enumerate(rows, 1):
        if raw and (len(prompt.turns) > 1 or prompt.system or prompt.history):
            raise ForedraftError(f"prompt {number} is a conversation, which needs the chat template; leave out --raw")
    return number
