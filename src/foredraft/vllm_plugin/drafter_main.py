"""The drafter's process. Its argument is the file descriptor of a pipe, and it exits when the other end closes."""

import contextlib
import logging
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from foredraft.cache.pages import PagePool
from foredraft.cache.table import pages_for
from foredraft.drafters.small.translating.translator import Translator
from foredraft.errors import ForedraftError
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cores import usable_cores
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.rows import PAGE_SIZE
from foredraft.runtime.memory import available_bytes
from foredraft.text.tokenizer import OtherVocabularyError, Tokenizer
from foredraft.vllm_plugin.draft_model import DraftModel, OtherTokenizerModel, SameTokenizerModel
from foredraft.vllm_plugin.messages import Changes, Drafts, Failure, Job, Start

_CACHE_SHARE = 0.25  # By default the KV cache takes at most this share of the free memory.

_log = logging.getLogger("foredraft")


def serve(pipe: Connection) -> None:
    """Loads the draft model and then answers messages. Between messages it prefills prompts."""
    draft_model = _load(pipe.recv())
    pipe.send(Drafts({}, 0.0))
    while True:
        while not pipe.poll() and draft_model.prefill_chunk():
            pass
        match pipe.recv():
            case Changes(closed, opened, extended):
                for number in closed:
                    draft_model.close(number)
                for number, shared in opened.items():
                    draft_model.open(number, shared=shared)
                for number, tokens in extended.items():
                    draft_model.extend(number, tokens)
            case Job(lengths):
                started = time.perf_counter()
                drafts = draft_model.draft(lengths)
                pipe.send(Drafts(drafts, time.perf_counter() - started))


def _load(start: Start) -> DraftModel:
    settings = start.settings
    if settings.cores:
        _pin(set(settings.cores))
    backend = CpuBackend(settings.threads or (usable_cores() if settings.cores else max(1, usable_cores() // 2)))
    source = ModelSource(settings.draft)
    translator = _translator(start, Tokenizer(source.vocabulary, source.name))
    weights = load_weights(source.config, source.weights(), backend, quantize="int8")

    fitting = available_bytes() // backend.page_bytes(source.config.cache)
    if settings.cache_tokens and pages_for(settings.cache_tokens) > fitting:
        raise ForedraftError(f"Free memory holds a cache of {fitting * PAGE_SIZE} tokens; lower cache_tokens to that.")
    pages = pages_for(settings.cache_tokens or 0) or min(pages_for(start.most_tokens), int(fitting * _CACHE_SHARE))
    decoder = Decoder(source.config, weights, backend, pages)
    if translator:
        return OtherTokenizerModel(decoder, pages, start.vocabulary, translator)
    return SameTokenizerModel(decoder, PagePool(pages), start.vocabulary)


def _pin(cores: set[int]) -> None:
    """Pins this thread, and every thread that it starts afterwards, to the given cores."""
    if not hasattr(os, "sched_setaffinity"):
        raise ForedraftError("This system cannot pin a process to cores; set threads instead.")
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cores)
    if os.sched_getaffinity(0) != cores:
        raise ForedraftError(f"cores {sorted(cores)} are not all open to this process; choose among its container's.")


def _translator(start: Start, drafter: Tokenizer) -> Translator | None:
    """The translation between the two models' tokens, or None if they have the same tokenizer.

    vLLM reads more kinds of tokenizer than foredraft does. Those are taken to be the drafter's, with a warning, since a
    mismatch costs speed and never changes the text.
    """
    try:
        target = Tokenizer(_tokenizer_folder(start), start.tokenizer)
    except (ForedraftError, ValueError):
        _log.warning("Cannot check that %s has the same tokenizer as %s.", drafter.name, start.tokenizer)
        return None
    try:
        target.check_drafter(drafter)
    except OtherVocabularyError:
        return Translator(target, drafter, [] if target.eos_token_id is None else [target.eos_token_id])
    return None


def _tokenizer_folder(start: Start) -> Path:
    if os.path.isdir(start.tokenizer):
        return Path(start.tokenizer)
    cached = try_to_load_from_cache(start.tokenizer, "tokenizer_config.json", revision=start.tokenizer_revision)
    if not isinstance(cached, str):
        raise ValueError(start.tokenizer)
    return Path(cached).parent


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # vLLM handles Ctrl-C, and then ends this process.
    with Connection(int(sys.argv[1])) as pipe, contextlib.suppress(EOFError, ConnectionError):
        try:
            serve(pipe)
        except (EOFError, ConnectionError):
            raise
        except ForedraftError as error:
            pipe.send(Failure(str(error)))
        except Exception as error:
            traceback.print_exc()
            pipe.send(Failure(repr(error)))


if __name__ == "__main__":
    main()
