"""The sampling defaults of `chat`, `generate` and `serve`. The Python API, like vLLM's, has none but the model's."""

from collections.abc import Mapping
from dataclasses import replace

from foredraft.runtime.config import RuntimeConfig, Surroundings
from foredraft.runtime.core import Runtime

_TAIL_LIMITS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
_EVERYDAY = {"temperature": 0.8, **_TAIL_LIMITS}  # These are llama.cpp's, from `common_params_sampling`.


def load_with_everyday_sampling(config: RuntimeConfig, surroundings: Surroundings) -> Runtime:
    """Load a model, and limit its tail if its own defaults do not. Without a limit, a long reply decays into noise."""
    runtime = Runtime(config, surroundings)
    own: Mapping[str, float] = runtime.model_config.sampling_defaults
    if own.keys().isdisjoint(_TAIL_LIMITS):
        runtime.model_config = replace(runtime.model_config, sampling_defaults={**_EVERYDAY, **own})
    return runtime
