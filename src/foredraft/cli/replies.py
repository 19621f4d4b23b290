"""How `generate` and `chat` show a reply: its text on standard output and its figures on standard error."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from foredraft.cli.terminal import write
from foredraft.params import SamplingParams, with_defaults
from foredraft.results import Piece, Result

if TYPE_CHECKING:
    from foredraft.runtime.core import Runtime

Settings = dict[str, float | None]
"""The context and the sampling settings that are in force, once the defaults have filled them in."""

_NO_EFFECT = {"top_k": (0, -1), "top_p": (1,), "min_p": (0,), "repetition_penalty": (1,)}


def show_stream(pieces: Generator[Piece, None, None], shown: list[str]) -> Result | None:
    """Write one sample as it arrives, and return its result. `shown` collects its text, and keeps it on Ctrl-C."""
    result = None
    with closing(pieces):
        try:
            for piece in pieces:
                shown.append(piece.text)
                write(piece.text, from_draft=piece.from_draft)
                result = piece.result
        finally:
            if shown:
                write("\n")
    return result


def show_prefill(done: int, total: int) -> None:
    """On a terminal, show how much of a long prompt has been read. The line is erased once all of it has."""
    if sys.stderr.isatty():
        line = f"Reading the prompt: {done} of {total} tokens" if done < total else ""
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)


def settings_in_use(runtime: "Runtime", params: SamplingParams) -> Settings:
    params = with_defaults(params, runtime.model_config.sampling_defaults)
    return {name: getattr(params, name) for name in ("temperature", *_NO_EFFECT)} | {"max_context": runtime.max_context}


def describe(settings: Settings) -> str:
    """Name the settings that have an effect."""
    active = [name for name, neutral in _NO_EFFECT.items() if settings[name] not in neutral]
    sampling = ", ".join(f"{name.replace('_', '-')} {settings[name]:g}" for name in ("temperature", *active))
    return f"{sampling} | context {settings['max_context']}"


def figures(result: Result, settings: Settings) -> str:
    """Summarise a result's token counts, speed, acceptance and settings in one line."""
    return f"[{' | '.join([*_figures(result), describe(settings)])}]"


def _figures(result: Result) -> Iterator[str]:
    stats, tokens = result.stats, len(result.token_ids)
    yield f"prompt {stats.prompt_tokens} tokens ({stats.cached_tokens} reused) in {stats.prefill_seconds:.2f} s"
    if tokens > 1 and stats.decode_seconds > 0:
        yield f"reply {tokens} tokens at {(tokens - 1) / stats.decode_seconds:.1f}/s"
    else:
        yield f"reply {tokens} token{'s' * (tokens != 1)}"
    if (smc := result.smc) and smc.replaced is not None:
        yield f"{stats.tokens_per_step:.2f} a step | approximate: drafts replaced {smc.replaced} of the model's tokens"
    elif smc:
        size, rate = smc.effective_sample_size, smc.resampling_rate
        yield f"approximate: {size:.1f} effective particles, {rate:.0%} of rounds resampled"
    elif stats.drafted:
        yield f"{stats.tokens_per_step:.2f} a step, {stats.accepted} of {stats.drafted} draft tokens accepted"
    if result.finish_reason == "length":
        yield "cut at the length limit"
