"""The messages that cross the pipe between vLLM and the drafter's process."""

from dataclasses import dataclass

from foredraft.vllm_plugin.placement import Placement
from foredraft.vllm_plugin.settings import PluginSettings


@dataclass(frozen=True, kw_only=True)
class Start:
    """The first message. The drafter answers with `Ready` once its model has loaded and warmed up."""

    settings: PluginSettings
    placement: Placement
    tokenizer: str
    """The target's tokenizer, as a folder or a hub name."""
    tokenizer_revision: str | None
    vocabulary: int
    """The size of the target's vocabulary."""
    max_requests: int
    """The most requests that vLLM runs at once."""
    max_context: int
    max_draft_tokens: int


@dataclass(frozen=True)
class Ready:
    """The answer to `Start`."""

    backend: str
    """The name of the drafter's back end, for the log."""


@dataclass(frozen=True)
class Changes:
    """The sequences that have ended, started or grown, by number. The drafter does not answer this message."""

    closed: list[int]
    opened: dict[int, bool]
    """For each new sequence, True if it may share its prefix with others."""
    extended: dict[int, list[int]]


@dataclass(frozen=True)
class Job:
    """Asks for a draft of the given length for each of these sequence numbers."""

    lengths: dict[int, int]


@dataclass(frozen=True)
class Drafts:
    """The answer to a `Job`: the draft tokens by sequence number, and the time that drafting took."""

    tokens: dict[int, list[int]]
    seconds: float | None
    """None if the job compiled a kernel or captured a graph, which later jobs will not."""


@dataclass(frozen=True)
class Failure:
    """The drafter's last message, which says why it is exiting."""

    reason: str
