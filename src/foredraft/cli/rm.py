"""`foredraft rm`: removes a model's packed copies and, with the user's consent, its download."""

import sys
from typing import Annotated

import typer

from foredraft.cli.terminal import gigabytes, notify
from foredraft.errors import ForedraftError


def rm(
    model: Annotated[str, typer.Argument(help="A name that `foredraft models` lists.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before removing from the hub's cache.")] = False,
    packed: Annotated[bool, typer.Option("--packed", help="Remove only the packed copies.")] = False,
) -> None:
    """Remove a downloaded model and its packed copies. A folder or a file of your own is never removed.

    \b
    foredraft rm HuggingFaceTB/SmolLM2-1.7B-Instruct
    foredraft rm --packed ./my-model
    """
    from foredraft.runtime.inventory import find_stored

    copies, download = find_stored(model)
    if not (copies or download):
        raise ForedraftError(f"nothing is stored for {model}; `foredraft models` lists what is")
    freed = sum(copy.nbytes for copy in copies)
    if download and not packed:
        for name, nbytes in download.listing().items():
            notify(f"{gigabytes(nbytes):>10}  {name}")
        if not yes:
            _confirm(model, download.nbytes)
        freed += download.nbytes
        download.remove()
    for copy in copies:
        copy.remove()
    notify(f"Removed {gigabytes(freed)}.")


def _confirm(name: str, nbytes: int) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ForedraftError(f"{name} is in the hub's cache, which other programs share; add --yes, or --packed")
    question = f"Remove these files ({gigabytes(nbytes)}) from the hub's cache, which other programs share? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ForedraftError("nothing was removed; --packed removes only the packed copies")
