"""Loads the draft model in the drafter's process, with the engine's devices, memory accounts and loader."""

import contextlib
import logging
import os
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from foredraft.cache.pages import PagePool
from foredraft.cache.table import pages_for
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.drafters.small.kind import SmallModelKind
from foredraft.drafters.small.translating.translator import Translator
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.cores import usable_cores
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import PAGE_SIZE
from foredraft.runtime.devices import DeviceConfig, choose_hardware
from foredraft.runtime.footprint import Account, Footprint, free_bytes, reporting_memory_errors
from foredraft.text.tokenizer import OtherVocabularyError, Tokenizer
from foredraft.vllm_plugin.draft_model import DraftModel, OtherTokenizerModel, SameTokenizerModel
from foredraft.vllm_plugin.messages import Start

# By default the KV cache takes at most these shares of the memory that the weights leave free.
_CPU_CACHE_SHARE, _GPU_CACHE_SHARE = 0.25, 0.5

_log = logging.getLogger("foredraft")


def load(start: Start) -> DraftModel:
    """Returns the draft model, warmed up. All that can be refused is, before its weights download."""
    settings = start.settings
    if settings.cores:
        _pin(set(settings.cores))
    threads = settings.threads or (usable_cores() if settings.cores else max(1, usable_cores() // 2))
    source = _whole_model(settings.draft)
    kind = SmallModelKind(source)
    if kind.has_states:
        raise ForedraftError(f"{kind.name} has recurrent states, which the plugin does not keep; name another draft.")
    translator = _translator(start, Tokenizer(source.vocabulary, source.name))

    devices = DeviceConfig(device=start.placement.device, threads=threads)
    backend = choose_hardware(devices, check_room=lambda _: None).target
    pages = _cache_pages(start, kind, backend)
    with reporting_memory_errors(source.name, backend):
        decoder = kind.load_decoder(backend, pages)
    model = (
        OtherTokenizerModel(decoder, pages, start.vocabulary, translator)
        if translator
        else SameTokenizerModel(decoder, PagePool(pages), start.vocabulary)
    )
    if backend.accelerated:
        model.warm_up(start.max_requests, start.max_draft_tokens)
    return model


def _whole_model(name: str) -> ModelSource:
    try:
        return ModelSource(name)
    except ForedraftError:
        found = open_drafter(name)  # If it is no other kind of drafter either, this says what is wrong with it.
    raise ForedraftError(
        f"{name} is {found.kind}, which needs the target's hidden states; name a small model as draft, or use vLLM's "
        "own speculative_config without the plugin."
    )


def _cache_pages(start: Start, kind: SmallModelKind, backend: Backend) -> int:
    """Returns the size of the KV cache, or raises an error that says what would make the model and its cache fit."""
    free, left_by_target = free_bytes(backend), start.placement.shared_bytes
    if left_by_target is not None:  # A worker starts its drafter before the target has taken its own share.
        free = min(free, left_by_target)
    account = Account([Footprint(kind.name, backend, kind.needs_on)], free)
    share = _GPU_CACHE_SHARE if backend.accelerated else _CPU_CACHE_SHARE
    default = min(start.max_requests * pages_for(start.max_context), max(1, int(account.pages * share)))
    pages = pages_for(start.settings.cache_tokens or 0) or default
    if pages <= account.pages:
        return pages
    remedy = "free some memory" if left_by_target is None else "lower gpu_memory_utilization"
    if account.pages:
        raise ForedraftError(
            f"Free memory holds a cache of {account.pages * PAGE_SIZE} tokens; lower cache_tokens to that, or {remedy}."
        )
    raise ForedraftError(
        f"{kind.name} needs {account.needed_bytes(pages) / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free; "
        f"{remedy}, or choose another draft_device."
    )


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
