"""The frequencies of rotary position embeddings (RoPE), from a model's config.json."""

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.fields import Json, malformed, positive, section, unsupported


def rope_frequencies(config: Json, head_dim: int) -> tuple[float, ...]:
    """Pair i of a head turns by theta ** (-2 i / head_dim) radians per position, before any scaling.

    That is rounded to float32, in transformers' order of operations, so that both rotate by the same angles.
    """
    rope = {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **(section(config, "rope_scaling") or section(config, "rope_parameters")),
    }
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise unsupported(f"the RoPE type {kind!r}", "default or llama3 RoPE")
    if any(isinstance(value, dict) for value in rope.values()):
        raise unsupported("RoPE that differs by layer type", "one set of rope_parameters")
    if rope["partial_rotary_factor"] not in (None, 1):
        raise unsupported(f"partial_rotary_factor {rope['partial_rotary_factor']!r}", "RoPE over the whole head")
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    frequencies = 1 / np.float_power(positive(rope, "rope_theta"), exponents).astype(np.float32)
    return tuple((_scale_llama3(frequencies.astype(np.float64), rope) if kind == "llama3" else frequencies).tolist())


def _scale_llama3(frequencies: NDArray[np.float64], rope: Json) -> NDArray[np.float64]:
    """Slow the pairs that turn few times in the original context, keep those that turn often, and blend between."""
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    if high < low:
        raise malformed("high_freq_factor", high, f"at least low_freq_factor ({low})")
    turns = positive(rope, "original_max_position_embeddings") * frequencies / (2 * np.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return (1 - kept) * frequencies / positive(rope, "factor") + kept * frequencies
