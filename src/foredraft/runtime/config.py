"""The arguments of `LLM`, as one object that the commands, the server and the benchmark also build.

The command line imports this module before it has parsed its arguments, so the back ends are imported on demand.
"""

import os
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from foredraft.errors import ForedraftError
from foredraft.methods import Method, MethodChoice, choose_method
from foredraft.params import LARGEST_MAX_BATCH, check_int, check_kv_cache_dtype

if TYPE_CHECKING:
    from foredraft.runtime.devices import DeviceConfig
    from foredraft.runtime.footprint import Limits

ModelName = str | os.PathLike[str]

_MAX_CACHE_TOKENS = 2**28


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What the commands allow a model, and the Python API does not."""

    prefix_bytes: int = 0
    """The most that the preambles of all models may take on disk."""
    promised_bytes: int | None = None
    """If other models are loaded, the host memory that they have planned for and that still looks free."""


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    """What to load and how to run it. `LLM` describes the fields. Each method checks some of them and groups them."""

    model: ModelName
    method: MethodChoice = "auto"
    draft: ModelName | None = None
    draft_tokens: int | None = None
    acceptance: str = "match"
    overlap: bool = False
    lookup_memory: bool = False
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    max_batch: int | None = None
    max_context: int | None = None
    cache_tokens: int | None = None
    threads: int | None = None
    device: str = "auto"
    draft_device: str | None = None
    draft_threads: int | None = None
    cuda_graphs: bool = True
    row_invariant: bool = True

    def chosen_method(self) -> Method:
        if not isinstance(self.lookup_memory, bool):
            raise ForedraftError(f"lookup_memory must be True or False, not {self.lookup_memory!r}.")
        method = choose_method(
            self.method,
            draft_tokens=self.draft_tokens,
            acceptance=self.acceptance,
            overlap=self.overlap,
            draft=self.draft,
            draft_device=self.draft_device,
            draft_threads=self.draft_threads,
        )
        return replace(method, lookup_memory=self.lookup_memory)

    def limits(self) -> "Limits":
        from foredraft.runtime.footprint import Limits

        batch, context, cache = self.max_batch, self.max_context, self.cache_tokens
        return Limits(
            max_batch=None if batch is None else check_int("max_batch", batch, 1, LARGEST_MAX_BATCH),
            max_context=None if context is None else check_int("max_context", context, 2),
            cache_tokens=None if cache is None else check_int("cache_tokens", cache, 2, _MAX_CACHE_TOKENS),
        )

    def devices(self) -> "DeviceConfig":
        from foredraft.runtime.devices import DeviceConfig

        check_kv_cache_dtype(self.kv_cache_dtype)
        return DeviceConfig(**{field.name: getattr(self, field.name) for field in fields(DeviceConfig)})
