"""`foredraft pull`: downloads a model and its drafter, without loading them."""

from typing import Annotated

import typer

from foredraft.cli.terminal import exit_on_ctrl_c, notify


def pull(
    model: Annotated[str, typer.Argument(help="OWNER/NAME, OWNER/NAME:QUANTISATION or OWNER/NAME/FILE.gguf.")],
    drafter: Annotated[bool, typer.Option(help="Also download the drafter that the model would get.")] = True,
) -> None:
    """Download a model and its drafter, so that they later start without the network.

    \b
    foredraft pull HuggingFaceTB/SmolLM2-1.7B-Instruct
    foredraft pull OWNER/NAME-GGUF:Q4_K_M
    """
    with exit_on_ctrl_c():
        from foredraft.drafters.loading.protocol import Target
        from foredraft.methods import METHODS
        from foredraft.models.source import ModelSource
        from foredraft.runtime.pairing import choose_drafter

    source = ModelSource(model)
    source.weights()
    chosen = choose_drafter(Target(source), None, METHODS["auto"]) if drafter else None
    notify(f"{model} is ready" + (f", with the drafter {chosen.name}." if chosen else "."))
