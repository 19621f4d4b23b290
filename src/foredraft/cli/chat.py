"""`foredraft chat`: a conversation, in which each turn finds the earlier ones in the prefix cache."""

import contextlib
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any, TextIO

import typer

from foredraft.cli.options import ModelLoader, System, model_options, option_groups, sampling_options, template_options
from foredraft.cli.replies import show_stream
from foredraft.cli.terminal import check_decoded, configure_input, notify
from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams

_HELP = "/reset starts again, /exit or Ctrl-D leaves, Ctrl-C stops a reply"


@option_groups(model=model_options, params=sampling_options, template=template_options)
def chat(*, system: System = None, model: ModelLoader, params: SamplingParams, template: dict[str, Any]) -> None:
    """Talk with a model, one message a line. /reset starts again and /exit leaves."""
    opening = [{"role": "system", "content": check_decoded("--system", system)}] if system else []
    history, failed = opening, False
    with model.load() as runtime:
        runtime.encode([{"role": "user", "content": "?"}], **template)  # Without a template, fail before anyone types.
        stdin = configure_input()
        for line in _messages(stdin):
            if line.strip() == "/reset":
                history = opening
                notify("[new conversation]")
                continue
            reply: list[str] = []
            try:
                asked = [*history, {"role": "user", "content": check_decoded("the message", line)}]
                show_stream(runtime.stream(asked, params, **template), reply)
            except ForedraftError as error:
                notify(f"error: {error} (that message was left out; /reset starts again)")
                failed = True
                continue
            except KeyboardInterrupt:
                if not stdin.isatty():
                    raise
                notify("[stopped]")
            if reply:
                history = [*asked, {"role": "assistant", "content": "".join(reply)}]
    if failed and not stdin.isatty():
        raise typer.Exit(1)


def _messages(stdin: TextIO) -> Iterator[str]:
    """Yield the lines that are not blank, up to /exit."""
    for line in _typed_lines() if stdin.isatty() else stdin:
        if line.strip() == "/exit":
            return
        if line.strip():
            yield line.removesuffix("\n")


def _typed_lines() -> Iterator[str]:
    editable = sys.stdout.isatty()
    if editable:
        with contextlib.suppress(ImportError):
            import_module("readline")  # Gives `input` line editing and history.
    notify(f"[{_HELP}]")
    while True:
        if not editable:  # `input` would write its prompt among the replies.
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            yield input("> " if editable else "")
        except EOFError:
            notify("")
            return
