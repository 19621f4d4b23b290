"""Classes for vLLM to load by their dotted paths. docs/vllm.md gives the flags.

There is no entry point, so none of this runs in a vLLM that does not name one of them.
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
    """Imports on demand: the drafter's process has no use for vLLM, and a wrong version must be refused first."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(f"{__name__}.support").check_version(import_module("vllm").__version__, name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
