"""Describes a model's pass to the engine, which times it to learn how its cost grows with the number of rows."""

from collections.abc import Callable
from dataclasses import dataclass

from foredraft.models.decoder import Decoder
from foredraft.ops.protocol import Backend
from foredraft.ops.rows import Rows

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
    prepare: Callable[[int], Callable[[Rows], object]]
    """Given a number of pages, returns a function that runs the pass in a scratch KV cache of that size."""
    vocab_size: int = 1
    """The timed rows hold token ids below this."""
    scale: float = 1.0
    """The real pass takes this many times as long as the timed one."""
    attention_scale: float = 1.0
    """The real pass has this many times the layers of the timed one."""


Cost = Callable[[float], float]
"""The seconds that a pass takes, given its number of rows."""
Measure = Callable[[TimedPass], Cost]


def decoder_pass(decoder: Decoder) -> TimedPass:
    """A decoder's whole pass. On a CPU only the first layers and the head are timed, and scaled up by their bytes."""
    weights, config = decoder.weights, decoder.config
    enough = max(2, (_SAMPLE_BYTES - weights.head.nbytes) // weights.layers[0].nbytes + 1)
    sample = slice(None if decoder.backend.accelerated else enough)
    return TimedPass(
        name="decoder",
        shape=(config.hidden_size, config.vocab_size, len(weights.layers), weights.head.nbytes),
        weight_bytes=weights.pass_bytes,
        backend=decoder.backend,
        prepare=lambda pages: decoder.some_layers(sample, pages).run,
        vocab_size=config.vocab_size,
        scale=weights.pass_bytes / (weights.head.nbytes + sum(layer.nbytes for layer in weights.layers[sample])),
        attention_scale=len(weights.layers) / len(weights.layers[sample]),
    )
