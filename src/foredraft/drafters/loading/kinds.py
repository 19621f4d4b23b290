"""The table of the kinds of draft model. Nothing outside a kind's own folder tells the kinds apart."""

import os

from foredraft.drafters.block.dflash.kind import DFlashKind
from foredraft.drafters.block.flexdraft.kind import FlexDraftKind
from foredraft.drafters.loading.protocol import DraftSource
from foredraft.drafters.small.kind import SmallModelKind
from foredraft.drafters.small.translating.kind import TranslatingKind
from foredraft.drafters.state.assistant.kind import AssistantKind
from foredraft.drafters.state.eagle.kind import EagleKind
from foredraft.drafters.state.mtp.kind import MtpKind
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles

KINDS: dict[str, type[DraftSource]] = {
    "dflash": DFlashKind,
    "flexdraft": FlexDraftKind,
    "eagle3": EagleKind,
    "mtp": MtpKind,
    "assistant": AssistantKind,
    "small_model": SmallModelKind,
    "translating": TranslatingKind,
}
"""Where several kinds could draft for a target, the earlier one is preferred."""


def open_drafters(name: str | os.PathLike[str]) -> list[DraftSource]:
    """The checkpoint `name` as each kind that recognises it. There is at least one."""
    files, sources, errors = ModelFiles(name), [], []
    for kind in KINDS.values():
        try:
            if source := kind.open(files):
                sources.append(source)
        except ForedraftError as error:
            errors.append(error)
    if not sources:
        raise errors[0]  # The small model's kind recognises or refuses any checkpoint, so there is an error.
    return sources


def open_drafter(name: str | os.PathLike[str]) -> DraftSource:
    """The checkpoint `name` as the first kind that recognises it."""
    return open_drafters(name)[0]
