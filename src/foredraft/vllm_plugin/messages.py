"""What crosses the pipe between vLLM and the drafter's process."""

from dataclasses import dataclass

from foredraft.vllm_plugin.settings import PluginSettings


@dataclass(frozen=True, kw_only=True)
class Start:
    """The first message. Its answer is `Drafts` with none in it, once the model has loaded."""

    settings: PluginSettings
    tokenizer: str
    """The target's, as a folder or a hub name."""
    tokenizer_revision: str | None
    vocabulary: int
    most_tokens: int
    """How many tokens vLLM's running requests can hold together."""


@dataclass(frozen=True)
class Changes:
    """What has happened to the texts, by their numbers. It gets no answer."""

    closed: list[int]
    opened: dict[int, bool]
    """Whether each may share its prefix with others."""
    extended: dict[int, list[int]]


@dataclass(frozen=True)
class Job:
    lengths: dict[int, int]


@dataclass(frozen=True)
class Drafts:
    tokens: dict[int, list[int]]
    seconds: float


@dataclass(frozen=True)
class Failure:
    """The drafter's last message."""

    reason: str
