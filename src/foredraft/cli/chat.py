"""`foredraft chat`: a conversation, in which each turn finds the earlier ones in the prefix cache."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any, TextIO

import typer

from foredraft.cli.chatting.session import Session, Show
from foredraft.cli.options import ModelLoader, System, model_options, option_groups, sampling_options, template_options
from foredraft.cli.replies import show_stream
from foredraft.cli.terminal import check_decoded, configure_input, notify
from foredraft.data.text import MAX_TEXT_BYTES
from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams

_MARKDOWN_HELP = "On a terminal, render Markdown. Without it, accepted draft tokens are green."


@option_groups(model=model_options, params=sampling_options, template=template_options)
def chat(
    *,
    system: System = None,
    markdown: Annotated[bool, typer.Option(help=_MARKDOWN_HELP)] = True,
    model: ModelLoader,
    params: SamplingParams,
    template: dict[str, Any],
) -> None:
    """Talk with a model. /help lists the commands, /reset starts again and /exit leaves.

    \b
    foredraft chat -m HuggingFaceTB/SmolLM2-1.7B-Instruct
    foredraft chat -m MODEL --quantize int4 --system "Answer in French."
    """
    system, failed = check_decoded("--system", system) if system else None, False
    with model.load() as runtime:
        runtime.encode([{"role": "user", "content": "?"}], **template)  # Without a template, fail before anyone types.
        stdin = configure_input()
        session = Session(runtime, params, template, system, _display(markdown and not params.structured_outputs))
        for entry in _entries(stdin):
            try:
                session.enter(check_decoded("the message", entry), typed=stdin.isatty())
            except ForedraftError as error:
                notify(f"error: {error}")
                failed = True
            except KeyboardInterrupt:
                if not stdin.isatty():
                    raise
                notify("[stopped]")
    if failed and not stdin.isatty():
        raise typer.Exit(1)


def _display(markdown: bool) -> Show:
    if not (markdown and sys.stdout.isatty()):
        return show_stream
    from foredraft.cli.chatting.markdown import show_markdown

    return show_markdown


def _lines(stdin: TextIO) -> Iterator[str]:
    while line := stdin.readline(MAX_TEXT_BYTES + 1):
        if len(line) > MAX_TEXT_BYTES:
            raise ForedraftError(f"a line of standard input is over the limit of {MAX_TEXT_BYTES / 1e6:g} MB")
        yield line


def _entries(stdin: TextIO) -> Iterator[str]:
    """Yield the entries that are not blank, up to /exit. In a pipe, each line is one."""
    entries = _lines(stdin)
    if stdin.isatty():
        from foredraft.cli.chatting.keyboard import typed_entries

        entries = typed_entries()
    for entry in entries:
        if entry.strip() == "/exit":
            return
        if entry.strip():
            yield entry.removesuffix("\n")
