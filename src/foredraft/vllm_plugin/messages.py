"""The messages that cross the pipe between vLLM and the drafter's process."""

from dataclasses import dataclass

from foredraft.vllm_plugin.settings import PluginSettings


@dataclass(frozen=True, kw_only=True)
class Start:
    """The first message. The drafter answers with an empty `Drafts` once its model has loaded."""

    settings: PluginSettings
    tokenizer: str
    """The target's tokenizer, as a folder or a hub name."""
    tokenizer_revision: str | None
    vocabulary: int
    """The size of the target's vocabulary."""
    most_tokens: int
    """The most tokens that vLLM's running requests can hold together."""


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
    seconds: float


@dataclass(frozen=True)
class Failure:
    """The drafter's last message, which says why it is exiting."""

    reason: str
