"""Has the target write its own training prompts, by continuing an empty user turn (Magpie, arXiv 2406.08464)."""

import math
import time
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from foredraft.data.files import locked
from foredraft.data.journal import Journal
from foredraft.data.prompts import Message
from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams
from foredraft.runtime.core import Runtime
from foredraft.runtime.footprint import Planned
from foredraft.train.data.build_corpus import MANIFEST
from foredraft.train.data.generate import full_batch_config
from foredraft.train.files import FORMAT
from foredraft.train.settings import TrainSettings
from foredraft.train.trainer.distributed import Processes

OWN_PROMPTS = "prompts.jsonl"
TIME_SHARE = 0.04
"""The share of --time that goes to writing prompts. That gives about as many as there is time to answer."""
_SAMPLES = 64  # from one seed
_MAX_TOKENS = 96
_MOST_BATCHES = 4096


@dataclass(frozen=True)
class _Batch:
    """One line of the file."""

    prompts: list[str]
    format: int = FORMAT
    seconds: float = 0.0


def own_prompts(settings: TrainSettings, target: Planned, processes: Processes) -> list[list[Message]]:
    """The conversations in the data folder's file of prompts. The main process first writes any that are missing.

    Once the replies have been begun, the prompts never change.
    """
    folder = settings.data_folder
    if (begun := (folder / MANIFEST).exists()) and not (folder / OWN_PROMPTS).exists():
        raise ForedraftError(f"{folder} was made from prompt files; give the same --prompts, or choose another folder.")
    processes.barrier()
    if processes.is_main and not begun:
        _write(folder / OWN_PROMPTS, settings, target, processes)
    processes.barrier()
    batches = Journal(folder / OWN_PROMPTS, _Batch, FORMAT).records
    return [[{"role": "user", "content": prompt}] for batch in batches for prompt in batch.prompts]


def _write(path: Path, settings: TrainSettings, target: Planned, processes: Processes) -> None:
    """Adds batches of prompts to the file until they have taken their share of the time."""
    allowed = TIME_SHARE * settings.seconds
    config = replace(full_batch_config(settings.model, target), max_context=None)
    with Runtime(config) as runtime, locked(path.parent):
        journal = Journal(path, _Batch, FORMAT)
        opening, params = _empty_user_turn(runtime, settings)
        seeds = math.ceil(runtime.max_batch / _SAMPLES)
        while (spent := sum(batch.seconds for batch in journal.records)) < allowed:
            if (number := len(journal.records)) == _MOST_BATCHES:
                return
            processes.display.progress("Writing prompts", spent / allowed, f"{number * seeds * _SAMPLES} prompts")
            started = time.monotonic()
            each = [replace(params, seed=number * seeds + seed) for seed in range(seeds)]
            results = runtime.generate([opening] * seeds, each)
            prompts = [text for result in results if (text := result.text.strip())]
            journal.add(_Batch(prompts, seconds=time.monotonic() - started))


def _empty_user_turn(runtime: Runtime, settings: TrainSettings) -> tuple[list[int], SamplingParams]:
    """The tokens that come before a user's first words, and the settings with which the model writes those words.

    A model without a chat template writes the start of a document.
    """
    tokenizer = runtime.tokenizer
    params = SamplingParams(n=_SAMPLES, max_tokens=min(_MAX_TOKENS, settings.generation.max_tokens), temperature=1)
    if not tokenizer.has_chat_template:
        return tokenizer.encode("\n"), params
    one, other = (
        list(tokenizer.encode_chat([{"role": "user", "content": word}], None, settings.generation.chat_template_kwargs))
        for word in ("Yes", "No")
    )
    opening, closing = _shared_start(one, other), _shared_start(one[::-1], other[::-1])[::-1]
    end_of_turn = [token for token in closing if not tokenizer.is_text(token)][:1]
    return opening, replace(params, stop_token_ids=end_of_turn)


def _shared_start(one: list[int], other: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
