"""The `foredraft` command. Only the chosen subcommand is imported, and it checks its arguments before loading."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from foredraft.cli.command import Command
from foredraft.cli.options import METHOD_PANELS
from foredraft.cli.terminal import INTERRUPTED, NoticeHandler, configure_output, notify
from foredraft.errors import ForedraftError

# Each subcommand is this function in the module that has the subcommand's name.
_FUNCTIONS = {
    "generate": "generate",
    "chat": "chat",
    "serve": "serve",
    "models": "models",
    "pull": "pull",
    "rm": "rm",
    "bench": "bench",
    "eval": "evaluate",
    "train": "train",
}
_OTHERS_COMMANDS = {
    "run": "chat MODEL`, or `foredraft generate MODEL PROMPT",
    **dict.fromkeys(("list", "ls"), "models"),
    "download": "pull MODEL",
    **dict.fromkeys(("remove", "delete"), "rm MODEL"),
    **dict.fromkeys(("server", "start"), "serve"),
}


class _LazyCommands(Mapping[str, Any]):
    """The subcommands by name. Looking one up imports its module."""

    def __getitem__(self, name: str) -> Any:
        function_name = _FUNCTIONS[name]
        single = typer.Typer(add_completion=False)
        single.command(name, cls=Command)(getattr(import_module(f"foredraft.cli.{name}"), function_name))
        command = typer.main.get_command(single)
        command.params.sort(key=lambda each: getattr(each, "rich_help_panel", None) in METHOD_PANELS)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_FUNCTIONS)

    def __len__(self) -> int:
        return len(_FUNCTIONS)


class _LazyGroup(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _LazyCommands()
        super().__init__(**settings)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _OTHERS_COMMANDS:
            ctx.fail(f"there is no command {args[0]}; use `foredraft {_OTHERS_COMMANDS[args[0]]}`")
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LazyGroup,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"foredraft {version('foredraft')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Speculative decoding: a language model answers faster, with the same text.

    \b
    foredraft chat HuggingFaceTB/SmolLM2-1.7B-Instruct
    foredraft generate --help
    """


def main() -> NoReturn:
    """Run the process's command line, and exit with its status."""
    configure_output()
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # This has been reported already, and a normal exit would report it again with a traceback.
        os._exit(status or 1)
    if status == INTERRUPTED:
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        os._exit(status)  # A normal exit would wait for the threads of a download.
    sys.exit(status)


def run(arguments: Sequence[str], link: object = None) -> int:
    """Run one command line and return its exit status. Whatever the user can put right is reported in one line.

    `link` is for `serve` in a worker's process.
    """
    logger, handler = logging.getLogger("foredraft"), NoticeHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return app(arguments or ["--help"], prog_name="foredraft", standalone_mode=False, obj=link) or 0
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
        logger.setLevel(logging.NOTSET)
