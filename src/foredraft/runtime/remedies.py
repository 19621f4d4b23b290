"""Says how much memory is missing, and what would make the models fit. Each remedy is planned before it is named."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from foredraft.errors import ForedraftError
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import PAGE_SIZE
from foredraft.params import Quantization
from foredraft.runtime.devices import is_cuda, with_int8_cache
from foredraft.runtime.footprint import LEAST_USEFUL_CONTEXT, Workload

_GGUF_NAMES: dict[Quantization, str] = {"int8": "Q8_0", "int4": "Q4_0"}
_FEWEST_BITS = 3  # The smallest GGUF files that run, in Q2_K, have about so many bits a weight.
_SMALL_MODEL_BITS = 5  # A 4-bit file has about so many, with its scales and the matrices that it keeps finer.


def shortage(workload: Workload) -> ForedraftError:
    """The error for a workload that does not fit."""
    pages, asked = workload.useful_pages, workload.limits.asked_tokens
    account = min(workload.accounts, key=lambda each: each.spare_bytes(pages))
    backend, names = account.models[0].backend, " with ".join(model.name for model in account.models)
    place = f"{f' on {backend.device}' * is_cuda(backend)}{f' for a cache of {asked} tokens' * bool(asked)}"
    *others, last = [*_remedies_in_place(workload), *_other_devices(workload)]
    return ForedraftError(
        f"{names} needs {_size(account.needed_bytes(pages))} of memory{place} and {_size(account.free_bytes)} is free, "
        f"so {_size(-account.spare_bytes(pages))} is missing; {', '.join(others)}{', or ' * bool(others)}{last}."
    )


def _remedies_in_place(workload: Workload) -> list[str]:
    """Every single change that is enough. Failing those, the changes that are enough with a smaller cache."""
    changes = dict(_changes(workload))
    remedies = [f"use {name}" for name, changed in changes.items() if _fits(changed)]
    remedies = [*_smaller_cache(workload), *remedies, *_smaller_file(workload)]
    pairs = (f"use {name} and {cache}" for name, changed in changes.items() for cache in _smaller_cache(changed))
    return remedies or list(pairs) or [_smaller_model(workload)]


def _changes(workload: Workload) -> Iterator[tuple[str, Workload]]:
    target, drafter = workload.target, workload.drafter
    if target.backend.kv_cache_dtype != "int8":
        moved = drafter and replace(drafter, backend=with_int8_cache(drafter.backend))
        changed = Workload(replace(target, backend=with_int8_cache(target.backend)), workload.limits, moved)
        yield "kv_cache_dtype='int8' (--kv-cache-dtype int8)", changed
    if target.backend.quantizes and not target.source.quantized:
        forms = {name: replace(workload, target=replace(target, quantize=name)) for name in get_args(Quantization)}
        name = "int8" if _fits(forms["int8"]) else "int4"
        yield f"quantize={name!r} (--quantize {name})", forms[name]
    if drafter:
        yield "no drafter (method='lookup')", replace(workload, drafter=None)


def _other_devices(workload: Workload) -> Iterator[str]:
    target, drafter = workload.target, workload.drafter
    cpu: Backend = CpuBackend(1, kv_cache_dtype=target.backend.kv_cache_dtype)
    moved = drafter and replace(drafter, backend=cpu)
    if drafter and drafter.runs_apart and is_cuda(drafter.backend) and _fits(replace(workload, drafter=moved)):
        yield "use draft_device='cpu'"
    if is_cuda(target.backend) and _fits(Workload(replace(target, backend=cpu), workload.limits, moved)):
        yield "use device='cpu'"


def _smaller_cache(workload: Workload) -> Iterator[str]:
    """A shorter context can turn a sliding window into full attention, and so each size is planned again."""
    limits = workload.limits
    while limits.asked_tokens and (tokens := workload.pages * PAGE_SIZE):
        if _fits(workload):
            lowered = [name for name, value in vars(workload.limits).items() if value != getattr(limits, name)]
            yield f"lower {' and '.join(lowered)} to {workload.limits.asked_tokens}"
            return
        tokens -= tokens % LEAST_USEFUL_CONTEXT if tokens > LEAST_USEFUL_CONTEXT else 0  # Free memory varies a little.
        context = limits.max_context and min(limits.max_context, tokens)
        smaller = replace(limits, max_context=context, cache_tokens=limits.cache_tokens and tokens)
        workload = Workload(replace(workload.target, context=context), smaller, workload.drafter)


def _smaller_file(workload: Workload) -> Iterator[str]:
    """The most exact of the two usual files that fits, or else the size that one may have."""
    source, room = workload.target.source, _room_for_weights(workload)
    if not source.quantized:
        return
    sizes = {file: source.requantized_bytes(workload.target.backend, name) for name, file in _GGUF_NAMES.items()}
    if fitting := [file for file, size in sizes.items() if size <= room]:
        yield f"use its {fitting[0]} file"
    elif (bits := 8 * room / source.parameter_count) >= _FEWEST_BITS:
        yield f"use a smaller file, whose weights take at most {_size(room)} ({bits:.1f} bits each)"


def _smaller_model(workload: Workload) -> str:
    billions = 8 * _room_for_weights(workload) / _SMALL_MODEL_BITS / 1e9
    if billions < 0.1:
        return "free some memory"
    return f"use a model of at most {billions:.1f} billion parameters, in 4 bits"


def _room_for_weights(workload: Workload) -> float:
    """The most that the target's weights could take, or 0 if it is another device that is too full."""
    own, *others = (account.spare_bytes(workload.useful_pages) for account in workload.accounts)
    return own + workload.target.footprint.needs.weight_bytes if min(others, default=0) >= 0 else 0


def _fits(workload: Workload) -> bool:
    return workload.pages >= workload.useful_pages


def _size(nbytes: float) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e8 else f"{max(0.1, nbytes / 1e6):.1f} MB"
