"""The `foredraft` command. Importing it is quick: a command loads PyTorch only once its arguments have passed."""

import contextlib
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from foredraft.cli import bench, chat, generate, serve, train
from foredraft.cli.eval import evaluate
from foredraft.cli.terminal import INTERRUPTED, NoticeHandler, configure_output, notify
from foredraft.errors import ForedraftError

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(bench.bench)
app.command("eval")(evaluate)
app.command()(train.train)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"foredraft {version('foredraft')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Speculative decoding: a language model answers faster, with the same text."""


def main() -> NoReturn:
    """The entry point of the process."""
    configure_output()
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Already reported. Python would say it again, at length, on the way out.
        os._exit(status or 1)
    if status == INTERRUPTED:
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        os._exit(status)  # A normal exit would wait for the threads of a download.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status. Whatever the user can put right is reported in one line."""
    logger, handler = logging.getLogger("foredraft"), NoticeHandler()
    logger.addHandler(handler)
    try:
        return app(arguments or ["--help"], prog_name="foredraft", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except typer.TyperException as error:
        notify(f"error: {error.format_message().rstrip('.')}; see --help")
        return error.exit_code
    except (ForedraftError, OSError) as error:
        notify(f"error: {error}")
        return 1
    finally:
        logger.removeHandler(handler)
