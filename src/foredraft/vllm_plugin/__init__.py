"""The classes that vLLM loads by their dotted paths. docs/vllm.md gives the flags.

The package has no vLLM entry point, so none of it runs unless a flag names one of these classes.
"""

from importlib import import_module

_HOMES = {
    "LookupProposer": "proposers",
    "LookupWorker": "workers",
    "MineDraftScheduler": "scheduler",
    "MineDraftWorker": "workers",
    "NullProposer": "proposers",
    "SmallModelProposer": "proposers",
    "SmallModelWorker": "workers",
}


def __getattr__(name: str) -> object:
    """Imports a class on demand, after checking vLLM's version. The drafter's process never imports vLLM."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(f"{__name__}.support").check_version(import_module("vllm").__version__, name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
