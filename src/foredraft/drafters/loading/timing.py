"""Describes a model's pass to the engine, which times it to learn how its cost grows with the number of rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from foredraft.cache.table import pages_for
from foredraft.cache.transient import TransientSize
from foredraft.models.decoder import Decoder
from foredraft.models.spec import Attention, LayerSpec
from foredraft.ops.arrays import Arrays
from foredraft.ops.cache_spec import CacheSpec, is_transient, reach
from foredraft.ops.protocol import Backend
from foredraft.ops.row_arrays import RowArrays

MOST_TIMED_ROWS = 256

_LONG_CONTEXT = 4096
_SAMPLE_BYTES = 400 << 20  # This is more than a CPU's caches hold, so a sample streams from memory as the model does.


@dataclass(frozen=True, kw_only=True)
class TimedPass:
    name: str
    """What the pass computes, such as "decoder"."""
    shape: tuple[int, ...]
    """Sizes that tell this model from others. With `name` and `weight_bytes`, they key the remembered cost curve."""
    weight_bytes: int
    """The bytes of weights that the pass reads, which also tell weight formats apart."""
    backend: Backend
    prepare: Callable[[int], Callable[[RowArrays], object]]
    """Given a number of pages, returns a function that runs the pass in a scratch KV cache of that size.

    That function is part of a launch, so it is array code. It gets causal rows of one sequence, all with logits.
    """
    page_bytes: int = 0
    """What each page adds to that cache, which then bounds the context that is timed. A few layers may leave it out."""
    vocab_size: int = 1
    """The timed rows hold token ids below this."""
    scale: float = 1.0
    """The real pass takes this many times as long as the timed one."""
    attention_scale: float = 1.0
    """The real pass has this many times the attention of the timed one."""
    window: float = math.inf
    """The real pass attends to at most so many tokens, however long the target's context is."""


Cost = Callable[[float], float]
"""The seconds that a pass takes, given its number of rows."""
Measure = Callable[[TimedPass], Cost]


def decoder_pass(decoder: Decoder) -> TimedPass:
    """A decoder's whole pass. On a CPU only the first layers and the head are timed, and scaled up by their bytes."""
    weights, config = decoder.weights, decoder.config
    sample = slice(None if decoder.backend.accelerated else _sample_size(decoder))
    kept = tuple(layer for layer in config.cache[sample] if not is_transient(layer))

    def prepare(pages: int) -> Callable[[RowArrays], object]:
        transient = timed_transient(config.cache[sample], pages)
        return from_state(decoder.backend.arrays, decoder.some_layers(sample, pages, transient).run, transient)

    return TimedPass(
        name="decoder",
        shape=(config.hidden_size, config.vocab_size, len(weights.layers), weights.head.nbytes),
        weight_bytes=weights.pass_bytes,
        backend=decoder.backend,
        prepare=prepare,
        page_bytes=decoder.backend.page_bytes(kept),
        vocab_size=config.vocab_size,
        scale=weights.pass_bytes / replace(weights, layers=weights.layers[sample]).pass_bytes,
        attention_scale=_attention_size(config.layers) / max(1, _attention_size(config.layers[sample])),
    )


def timed_transient(cache: CacheSpec, pages: int) -> TransientSize | None:
    """Transient layers have pages only for the timed rows, however long the context is."""
    return TransientSize(min(pages, pages_for(MOST_TIMED_ROWS)), 0, MOST_TIMED_ROWS) if reach(cache) else None


def from_state(
    xp: Arrays, run: Callable[[RowArrays], object], transient: TransientSize | None
) -> Callable[[RowArrays], object]:
    """Has any recurrent layers start from a state just before the timed rows, as they nearly do in a real pass."""
    if not transient:
        return run

    def run_from_state(rows: RowArrays) -> object:
        state = xp.concat([rows.slots[:1], 0 * rows.slots[:1]]).reshape(1, 1, 2)
        return run(rows._replace(transient_tables=rows.tables % transient.pages, states=state, most_replayed=0))

    return run_from_state


def _sample_size(decoder: Decoder) -> int:
    """Enough layers to stream from memory, and to hold every kind of cache that the model has."""
    weights, cache = decoder.weights, decoder.config.cache
    streaming = (_SAMPLE_BYTES - weights.head.nbytes) // weights.layers[0].active_bytes + 1
    return max(2, streaming, *(cache.index(kind) + 1 for kind in set(cache) if kind))


def _attention_size(layers: Sequence[LayerSpec]) -> int:
    """What a long context adds to the cost of these layers, in arbitrary units."""
    attentions = (layer.mixer for layer in layers if isinstance(layer.mixer, Attention))
    return sum(each.heads * each.head_dim * min(each.window or _LONG_CONTEXT, _LONG_CONTEXT) for each in attentions)
