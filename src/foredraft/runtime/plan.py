"""The memory plan: which devices have room for the models, and how large a KV cache and a batch fit beside them."""

import logging
from dataclasses import dataclass
from functools import cache

from foredraft.cache.table import pages_for
from foredraft.cache.transient import STATES_PER_SEQUENCE, TransientSize
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.dtype import QUANTIZED
from foredraft.ops.rows import PAGE_SIZE
from foredraft.params import DEFAULT_MAX_BATCH, LARGEST_MAX_BATCH, Quantization
from foredraft.runtime.devices import DeviceConfig, Hardware, choose_hardware
from foredraft.runtime.footprint import LEAST_PREFILL_ROWS, Footprint, Limits, Planned, Workload
from foredraft.runtime.remedies import shortage

# These are fractions of the memory that the weights and the least that one request needs leave free.
_TRANSIENT_SHARE = 0.25  # The sliding windows and recurrent states of further requests take at most this much first.
_CHUNK_SHARE = 0.1  # Within that, a larger chunk of a prompt takes at most this much.
# These are fractions of what is left then.
_CACHE_SHARE = 0.5  # By default the KV cache takes at most this much.
_GPU_CONTEXT_SHARE = 0.9  # On a GPU, which has little else to hold, it takes up to this much for one whole context.

_MOST_PAGES = 1 << 22  # Memory sets no limit where every layer has a window, since a page then takes none.
_CHECKPOINT_SEQUENCES = 16  # The transient layers have room for the checkpoints of so many more sequences.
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
    """The size of the cache of the target's layers that read only recent tokens, if it has any."""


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
    hardware = choose_hardware(device_config, check_room=check_room)
    _announce_longrope(source, limits.max_context)
    return planned(hardware), hardware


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
    least = workload.useful_pages if on_gpu or limits.asked_tokens else 2
    if workload.pages < least:
        raise shortage(workload)

    own, *others = workload.accounts
    max_batch = limits.max_batch or (LARGEST_MAX_BATCH if on_gpu else DEFAULT_MAX_BATCH)
    transient = _plan_transient(workload, max_batch, own.spare_bytes(least)) if own.transient_bytes else None
    if transient and transient.states and not limits.max_batch:
        max_batch = min(max_batch, transient.states // STATES_PER_SEQUENCE)
    spare = own.spare_bytes(0) - (target.transient_bytes(transient) - own.transient_bytes if transient else 0)
    fitting = min([int(spare // max(1, own.page_bytes)), *(account.pages for account in others)])
    pages = least if limits.cache_tokens else max(least, _default_pages(workload, max_batch, fitting))
    page_bytes = sum(account.page_bytes for account in workload.accounts)
    return MemoryPlan(pages, page_bytes, min(workload.context, pages * PAGE_SIZE), max_batch, transient)


def _default_pages(workload: Workload, max_batch: int, fitting: int) -> int:
    """A batch of whole contexts needs half of the useful pages. The rest is for drafts and for the prefix cache."""
    context = pages_for(max(workload.context, 256))
    useful = 2 * (workload.limits.max_batch or DEFAULT_MAX_BATCH) * context
    useful = max(useful, max_batch * min(context, pages_for(_BATCHED_CONTEXT)))
    pages = min(useful, int(fitting * _CACHE_SHARE), _MOST_PAGES)
    return max(pages, min(context, int(fitting * _GPU_CONTEXT_SHARE))) if workload.target.backend.accelerated else pages


def _plan_transient(workload: Workload, max_batch: int, spare: float) -> TransientSize:
    """With room for fewer sequences than `max_batch`, the scheduler runs fewer long ones at once."""
    target, limits, least = workload.target, workload.limits, workload.accounts[0].transient_bytes

    def is_within(share: float, size: TransientSize) -> bool:
        return target.transient_bytes(size) - least <= share * spare

    rows = target.backend.prefill_rows
    while rows > LEAST_PREFILL_ROWS and not is_within(_CHUNK_SHARE, target.transient_size(limits, 1, rows)):
        rows = max(rows // 2, LEAST_PREFILL_ROWS)
    sizes = (target.transient_size(limits, count, rows) for count in range(max_batch + _CHECKPOINT_SEQUENCES, 0, -1))
    return next(size for size in sizes if is_within(_TRANSIENT_SHARE, size))
