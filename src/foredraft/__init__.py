"""Speculative decoding: a language model answers faster, with the same text.

The names in `__all__` are the public interface. Submodules are private, apart from those that docs/extending.md and
docs/vllm.md name.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foredraft.errors import ForedraftError
    from foredraft.llm import LLM
    from foredraft.methods import D2SDSettings, DFlashSettings, Eagle3Settings, FlexDraftSettings, TreeSettings
    from foredraft.params import SamplingParams, SMCParams, StructuredOutputsParams
    from foredraft.results import Particle, Piece, Result, SMCResult, Stats, TokenLogprobs

__all__ = [
    "LLM",
    "D2SDSettings",
    "DFlashSettings",
    "Eagle3Settings",
    "FlexDraftSettings",
    "ForedraftError",
    "Particle",
    "Piece",
    "Result",
    "SMCParams",
    "SMCResult",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "TokenLogprobs",
    "TreeSettings",
]

# The modules are searched in this order, so that only `LLM` imports the engine.
_MODULES = ("errors", "params", "results", "methods", "llm")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            modules = (import_module(f"foredraft.{each}") for each in _MODULES)
            return next(getattr(module, name) for module in modules if hasattr(module, name))
        raise AttributeError(f"module 'foredraft' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
