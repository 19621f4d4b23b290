"""The memory plan: which devices have room for the models, and how large a KV cache and a batch fit beside them."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from foredraft.cache.table import pages_for
from foredraft.cache.transient import STATES_PER_SEQUENCE, TransientSize
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.dtype import QUANTIZED
from foredraft.ops.rows import PAGE_SIZE
from foredraft.params import DEFAULT_MAX_BATCH, LARGEST_MAX_BATCH, KVCacheDType, Quantization
from foredraft.runtime.devices import DeviceConfig, Hardware, choose_hardware
from foredraft.runtime.footprint import LEAST_PREFILL_ROWS, Account, Footprint, Limits, Planned, Workload
from foredraft.runtime.remedies import shortage

# These are fractions of the memory that the weights and the least that one request needs leave free.
_TRANSIENT_SHARE = 0.25  # The sliding windows and recurrent states of further requests take at most this much.
_CHUNK_SHARE = 0.1  # Within that, a larger chunk of a prompt takes at most this much.
# These are fractions of what is left then.
_CACHE_SHARE = 0.5  # By default the KV cache takes at most this much.
_GPU_CONTEXT_SHARE = 0.9  # On a GPU, which has little else to hold, it takes up to this much for one whole context.
# This is a fraction of what the KV cache leaves.
_CHECKPOINT_SHARE = 0.5  # Further checkpoints take at most this much, within the transient layers' share.

_MOST_PAGES = 1 << 22  # Memory sets no limit where every layer has a window, since a page then takes none.
_SPARE_SEQUENCES = 16  # Before the KV cache is sized, the transient layers get room for so many beyond the batch.
_MOST_CHECKPOINTS = 1024
_ROOMY = 32_768  # A model is loaded beside others only if it gets a context of so many tokens, or its whole one.
_BATCHED_CONTEXT = 2048  # A GPU's default batch is so large that its cache counts on only so many tokens a request.


@dataclass(frozen=True)
class MemoryPlan:
    pages: int
    """The size of the KV cache. On a CPU, a page takes memory only once it has been used."""
    page_bytes: int
    """The size of one page, summed over the models."""
    max_context: int
    max_batch: int
    transient: TransientSize | None
    """The size of the cache of each model's layers that read only recent tokens, if there are any."""
    planned_bytes: dict[str, int]
    """The most memory that it will take on each device."""


class CrowdedError(Exception):
    """Other models leave too little memory. Unloading one is better than a short context, no drafter or no GPU."""


def plan_target(
    source: ModelSource, device_config: DeviceConfig, limits: Limits, *, quantize: Quantization | None
) -> tuple[Planned, Hardware]:
    """Choose devices that have room for the target."""

    @cache
    def planned(hardware: Hardware) -> Planned:
        return Planned(source, hardware.target, quantize, limits.max_context)

    def check_room(hardware: Hardware) -> None:
        if (quantize or source.quantized) and not hardware.target.quantizes:
            raise ForedraftError(
                f"device={device_config.device!r} has no quantised layers; use device='auto', or a 16-bit model "
                "without quantize."
            )
        plan_memory(planned(hardware), limits)

    # If one of these is refused, trying another device would not help.
    source.config.context_limit(limits.max_context)
    if limits.cache_tokens and pages_for(limits.max_context or 0) > pages_for(limits.cache_tokens):
        raise ForedraftError("max_context is more than the cache holds; lower it, or raise cache_tokens.")
    stored = source.quantized and {dtype: name for name, dtype in QUANTIZED.items()}.get(source.quantized)
    if stored and quantize not in (None, stored):
        raise ForedraftError(f"{source.name} is in {stored} already; drop quantize, or give the 16-bit model.")
    hardware = choose_hardware(
        device_config, check_room=check_room, default_cache=partial(default_cache_dtype, source, quantize)
    )
    _announce_longrope(source, limits.max_context)
    return planned(hardware), hardware


def default_cache_dtype(source: ModelSource, quantize: str | None, device: str) -> KVCacheDType:
    """On a CPU, 8 bits make attention faster, and add little to the error of quantised weights.

    Keys with a bias keep 16 bits. Qwen2's have a few dimensions in the hundreds, which would coarsen all the others.
    """
    biased = any(attention.qkv_bias for attention in source.config.attentions)
    return "int8" if device == "cpu" and (quantize or source.quantized) and not biased else "fp16"


def _announce_longrope(source: ModelSource, max_context: int | None) -> None:
    """A cached key cannot change its rotation as the text grows, so one set of factors serves the whole run."""
    short, log = source.config.short_context, logging.getLogger("foredraft")
    if short and max_context is None:
        log.warning(
            "The context is the %d tokens of LongRoPE's short factors; max_context (--max-context) allows up to %d.",
            *(short, source.config.max_positions),
        )
    elif short and max_context and max_context > short:
        log.warning(
            "With this max_context, LongRoPE's long factors also apply to texts of up to %d tokens, which then differ "
            "from transformers'.",
            short,
        )


def plan_memory(target: Planned, limits: Limits, drafter: Footprint | None = None) -> MemoryPlan:
    """Size the KV cache and the batch, or raise an error that says what is missing and what would fit."""
    workload, on_gpu = Workload(target, limits, drafter), target.backend.accelerated
    if workload.pages < (least := workload.least_pages):
        raise shortage(workload) if limits.promised_bytes is None else CrowdedError

    max_batch = limits.max_batch or (LARGEST_MAX_BATCH if on_gpu else DEFAULT_MAX_BATCH)
    rows, sequences = _plan_transient(workload, max_batch)
    transient = workload.transient_size(sequences, rows)
    # The scheduler holds requests back if the target's states run out, but knows nothing of a drafter's.
    if transient and transient.states and (not limits.max_batch or (drafter and drafter.needs.transient)):
        max_batch = min(max_batch, transient.states // STATES_PER_SEQUENCE)
    accounts = [replace(account, transient=transient) for account in workload.accounts]
    fitting = min(account.pages for account in accounts)
    pages = least if limits.cache_tokens else max(least, _default_pages(workload, max_batch, fitting))

    def has_room(checkpoints: int) -> bool:
        size = workload.transient_size(sequences, rows, checkpoints)
        leaves_enough = all(_is_within(_CHECKPOINT_SHARE, each, size, pages) for each in accounts)
        return leaves_enough and _fits_share(_TRANSIENT_SHARE, workload, size)

    transient = workload.transient_size(sequences, rows, _most(min(pages, _MOST_CHECKPOINTS), has_room))
    page_bytes = sum(account.page_bytes for account in accounts)
    if limits.promised_bytes is not None and pages * PAGE_SIZE < min(workload.context, limits.asked_tokens or _ROOMY):
        raise CrowdedError
    planned = {
        each.models[0].backend.device: int(replace(each, transient=transient).needed_bytes(pages)) for each in accounts
    }
    return MemoryPlan(pages, page_bytes, min(workload.context, pages * PAGE_SIZE), max_batch, transient, planned)


def _default_pages(workload: Workload, max_batch: int, fitting: int) -> int:
    """A batch of whole contexts needs half of the useful pages. The rest is for drafts and for the prefix cache."""
    context = pages_for(max(workload.context, 256))
    useful = 2 * (workload.limits.max_batch or DEFAULT_MAX_BATCH) * context
    useful = max(useful, max_batch * min(context, pages_for(_BATCHED_CONTEXT)))
    pages = min(useful, int(fitting * _CACHE_SHARE), _MOST_PAGES)
    return max(pages, min(context, int(fitting * _GPU_CONTEXT_SHARE))) if workload.target.backend.accelerated else pages


def _plan_transient(workload: Workload, max_batch: int) -> tuple[int, int]:
    """The rows of a chunk, and the sequences. With fewer than `max_batch`, the scheduler runs fewer long ones."""
    rows = workload.target.backend.prefill_rows
    while rows > LEAST_PREFILL_ROWS and not _fits_share(_CHUNK_SHARE, workload, workload.transient_size(1, rows)):
        rows = max(rows // 2, LEAST_PREFILL_ROWS)

    def has_room(sequences: int) -> bool:
        return _fits_share(_TRANSIENT_SHARE, workload, workload.transient_size(sequences, rows))

    return rows, max(1, _most(max_batch + _SPARE_SEQUENCES, has_room))


def _fits_share(share: float, workload: Workload, size: TransientSize | None) -> bool:
    return all(_is_within(share, account, size, workload.least_pages) for account in workload.accounts)


def _is_within(share: float, account: Account, size: TransientSize | None, pages: int) -> bool:
    """Whether growing to this size takes at most a share of what is left beside so many pages."""
    more = replace(account, transient=size).transient_bytes - account.transient_bytes
    return more <= share * account.spare_bytes(pages)


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))
