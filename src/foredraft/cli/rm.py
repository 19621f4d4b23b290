"""`foredraft rm`: removes a model's packed copies and, with the user's consent, its download."""

import shutil
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from foredraft.cli.terminal import gigabytes, notify, printable
from foredraft.errors import ForedraftError

if TYPE_CHECKING:
    from foredraft.runtime.inventory import StoredModel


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

    if not (found := find_stored(model)):
        raise ForedraftError(f"nothing is stored for {model}; `foredraft models` lists what is")
    downloads = [] if packed else [each for each in found if each.files]
    copies, freed = [copy for each in found for copy in each.packed], sum(each.nbytes for each in downloads)
    if downloads and not yes:
        _confirm(", ".join(each.name for each in downloads), freed)
    for copy in copies:
        copy.remove()
    for each in downloads:
        _remove_download(each)
    notify(f"Removed {gigabytes(freed + sum(copy.nbytes for copy in copies))}.")


def _confirm(names: str, nbytes: int) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ForedraftError(f"{names} is in the hub's cache, which other programs share; add --yes, or --packed")
    question = f"Remove {names} ({gigabytes(nbytes)}) from the hub's cache, which other programs share? [y/N] "
    print(printable(question), end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ForedraftError("nothing was removed; --packed removes only the packed copies")


def _remove_download(model: "StoredModel") -> None:
    if model.repository:
        return shutil.rmtree(model.repository)
    for path in model.files:
        blob = path.resolve()
        path.unlink()
        if blob.parent.name == "blobs":  # A link that leads anywhere else is to a file of the user's.
            blob.unlink(missing_ok=True)
