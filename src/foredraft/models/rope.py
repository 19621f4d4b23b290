"""The frequencies of rotary position embeddings (RoPE), from a model's config.json."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.fields import Json, count, malformed, positive, section, unsupported
from foredraft.checkpoints.keys import Keys

Frequencies = NDArray[np.float64]

_KEYS = Keys(
    used=(
        *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor"),
        *("max_position_embeddings", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
        *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "long_factor", "short_factor"),
    ),
    fixed={"extrapolation_factor": [1]},
    # A text's three positions in multimodal RoPE are equal. transformers and llama.cpp both ignore `attn_factor`.
    inert=("mrope_section", "mrope_interleaved", "finetuned", "attn_factor"),
)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per position for each pair. With n of them, dimensions i and i + n of a head turn together."""
    factor: float = 1.0
    """What the cosines and sines are multiplied by."""
    short_context: int = 0
    short_frequencies: tuple[float, ...] = ()
    """LongRoPE's frequencies for a context of at most `short_context`."""

    def within(self, context: int) -> "Rope":
        """transformers switches when a text grows past that length, which would make a token depend on the cache."""
        return Rope(self.short_frequencies, self.factor) if context <= self.short_context else self


def rope_parameters(config: Json) -> Json:
    """RoPE's settings, which older configs keep partly at the top level."""
    original = config.get("original_max_position_embeddings")
    return {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **(section(config, "rope_scaling") or section(config, "rope_parameters")),
        **({"original_max_position_embeddings": original} if original else {}),
        "max_position_embeddings": config["max_position_embeddings"],
    }


def read_rope(config: Json, head_dim: int) -> Rope:
    """Of the d dimensions that turn, pair i turns by theta ** (-2 i / d) radians per position, before any scaling.

    That is rounded to float32, in transformers' order of operations, so that both rotate by the same angles.
    """
    rope = rope_parameters(config)
    if (kind := str(rope.get("rope_type", rope.get("type", "default")))) not in _KINDS:
        raise unsupported(f"the RoPE type {kind!r}", f"RoPE of one of the types {', '.join(_KINDS)}")
    if any(isinstance(value, dict) for value in rope.values()):
        raise unsupported("RoPE that differs by layer type", "one set of rope_parameters")
    _KEYS.check(rope, prefix="rope_parameters.")
    turning = int(head_dim * _share(rope))
    if kind != "proportional" and (turning < 2 or turning % 2):
        raise malformed("partial_rotary_factor", _share(rope), "a share of head_dim that is an even number")
    size = head_dim if kind == "proportional" else turning
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    frequencies = 1 / np.float_power(positive(rope, "rope_theta"), exponents).astype(np.float32)
    return _KINDS[kind](frequencies.astype(np.float64), rope)


def _share(rope: Json) -> float:
    if (share := _optional(rope, "partial_rotary_factor", 1)) > 1:
        raise malformed("partial_rotary_factor", share, "at most 1")
    return share


def _optional(rope: Json, name: str, default: float) -> float:
    return default if rope.get(name) is None else positive(rope, name)


def _listed(frequencies: Frequencies) -> tuple[float, ...]:
    return tuple(frequencies.tolist())


def _stretch(rope: Json) -> float:
    """How many times longer the context is than the one that the model was first trained with."""
    lengths = count(rope, "max_position_embeddings"), count(rope, "original_max_position_embeddings")
    return _optional(rope, "factor", lengths[0] / lengths[1])


def _proportional(frequencies: Frequencies, rope: Json) -> Rope:
    """The pairs span the whole head, and only the first of them turn."""
    turns = np.arange(len(frequencies)) < int(_share(rope) * len(frequencies))
    return Rope(_listed(frequencies * turns / _optional(rope, "factor", 1)))


def _llama3(frequencies: Frequencies, rope: Json) -> Rope:
    """Slow the pairs that turn few times in the original context, keep those that turn often, and blend between."""
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    if high < low:
        raise malformed("high_freq_factor", high, f"at least low_freq_factor ({low})")
    turns = positive(rope, "original_max_position_embeddings") * frequencies / (2 * np.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return Rope(_listed((1 - kept) * frequencies / positive(rope, "factor") + kept * frequencies))


def _yarn(frequencies: Frequencies, rope: Json) -> Rope:
    """YaRN (arXiv 2309.00071) blends by the pair's index, between the pairs that turn beta_fast and beta_slow times."""
    stretch, pairs, theta = _stretch(rope), len(frequencies), rope["rope_theta"]
    if theta <= 1:
        raise malformed("rope_theta", theta, "above 1")
    low, high = (
        pairs * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * turns), theta)
        for turns in (_optional(rope, "beta_fast", 32), _optional(rope, "beta_slow", 1))
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, stretch))

    factor = growth(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        factor = growth(positive(rope, "mscale")) / growth(positive(rope, "mscale_all_dim"))
    return Rope(_listed(frequencies * (1 - slowed + slowed / stretch)), _optional(rope, "attention_factor", factor))


def _longrope(frequencies: Frequencies, rope: Json) -> Rope:
    """LongRoPE (arXiv 2402.13753) has a divisor for each pair, in one list for short contexts and one for long."""

    def divided(name: str) -> tuple[float, ...]:
        if not isinstance(divisors := rope.get(name), list) or len(divisors) != len(frequencies):
            raise malformed(name, divisors, f"a list of {len(frequencies)} numbers")
        return _listed(frequencies / [positive({name: divisor}, name) for divisor in divisors])

    original = count(rope, "original_max_position_embeddings", low=2)
    factor = _optional(rope, "attention_factor", math.sqrt(1 + math.log(max(1, _stretch(rope)), original)))
    return Rope(divided("long_factor"), factor, original, divided("short_factor"))


_KINDS: dict[str, Callable[[Frequencies, Json], Rope]] = {
    "default": lambda frequencies, rope: Rope(_listed(frequencies)),
    "mrope": lambda frequencies, rope: Rope(_listed(frequencies)),
    "linear": lambda frequencies, rope: Rope(_listed(frequencies / positive(rope, "factor"))),
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
