"""`foredraft models`: lists what is on disk."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from foredraft.cli.terminal import gigabytes, notify
from foredraft.data.printable import printable


def models(
    as_json: Annotated[bool, typer.Option("--json", help="Write each model as one line of JSON.")] = False,
) -> None:
    """List the models on disk, with their sizes, their packed copies and the drafter that each would get.

    \b
    foredraft models
    foredraft models --json
    """
    from foredraft.runtime.inventory import describe_drafter, stored_models

    table = Table("Model", "Size", "Packed copies", "Drafter", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for model in (stored := stored_models()):
        packed, drafter = {copy.kind: copy.nbytes for copy in model.packed}, describe_drafter(model)
        if as_json:
            print(
                json.dumps({"model": model.name, "bytes": model.nbytes or None, "packed": packed, "drafter": drafter})
            )
        copies = ", ".join(f"{kind} {gigabytes(size)}" for kind, size in packed.items())
        cells = model.name, gigabytes(model.nbytes) if model.files else "", copies, drafter
        table.add_row(*(Text(printable(cell)) for cell in cells))
    if not stored:
        notify("There are no models on disk; get one with `foredraft pull HuggingFaceTB/SmolLM2-1.7B-Instruct`.")
    elif not as_json:
        Console(width=None if Console().is_terminal else 1000).print(table)
