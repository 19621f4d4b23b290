"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    """The target's log-probabilities at one position, before temperature and penalties."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The log-probabilities of the likeliest token ids, best first."""


@dataclass(kw_only=True)
class Stats:
    """How one result was made."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The number of prompt tokens that the prefix cache supplied."""
    steps: int = 0
    """The number of the target's passes after the prefill."""
    drafted: int = 0
    """The number of draft tokens that the target verified."""
    accepted: int = 0
    """The number of draft tokens that were accepted and reached the output."""
    tokens_per_step: float = 0.0
    """(output tokens - 1) / steps, which leaves out the prefill's token. It is 0 if that was the only token."""
    drafted_by_position: list[int] = field(default_factory=list)
    """Entry i counts the steps whose draft was more than i tokens deep."""
    accepted_by_position: list[int] = field(default_factory=list)
    """Entry i counts the steps that accepted more than i draft tokens. It is as long as `drafted_by_position`."""
    prefill_seconds: float = 0.0
    """The time from the request's first pass to its first token. Time in the queue is left out."""
    decode_seconds: float = 0.0
    """The time from the first token to the last."""


@dataclass(frozen=True, kw_only=True)
class Particle:
    """One of the replies that SMC-SD ended with."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    weight: float
    """The probability with which it was drawn as the result. The weights add up to 1."""


@dataclass(frozen=True, kw_only=True)
class SMCResult:
    """The population that a result was drawn from, and how well that stood for the target."""

    particles: list[Particle]
    """The final particles, without those that the request's settings rule out."""
    log_normaliser: float
    """Estimates the log of the sum, over all replies, of their probability to the `power`. At power 1 that is 0."""
    effective_sample_size: float
    """The mean over the rounds, before resampling. It lies between 1 and the number of particles."""
    resampling_rate: float
    """The share of the rounds that ended by resampling."""
    collapses: int
    """How often one particle replaced all, to keep within `max_lag`."""
    fallbacks: int
    """The rounds in which the target's token ended the drafts, since the guard or the settings had ruled them out."""
    replaced: int | None = None
    """Under a guard, how many draft tokens replaced the target's own draw. With 0, the text is plain decoding's."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """One finished sample of one prompt."""

    index: int
    """Which of the prompt's `n` samples this is."""
    text: str
    token_ids: list[int]
    """The output's token ids. They include the token that ended the reply, which `text` does not show."""
    finish_reason: FinishReason
    logprobs: list[TokenLogprobs] | None
    exact: bool
    """Whether the text follows the target's distribution exactly."""
    stats: Stats
    smc: SMCResult | None = None
    """The particles and their statistics, if the request was decoded by SMC-SD."""
    stop_reason: str | None = None
    """The stop string that ended the reply, if one did."""
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    """An entry for each token of the prompt, if they were asked for. The first token has None."""


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What a stream adds to one sample. The pieces of a sample join to its result."""

    index: int
    text: str
    """The new text. It may be empty, or lag the tokens, while a character or a possible stop string is incomplete."""
    token_ids: list[int]
    from_draft: bool
    """True if these tokens are accepted draft tokens, false if the target supplied them."""
    logprobs: list[TokenLogprobs] | None = None
    """The log-probabilities of each token, if they were asked for."""
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    """Those of the prompt, if they were asked for. Only a sample's first piece has them."""
    result: Result | None = None
    """The whole result. Only a sample's last piece has it."""
