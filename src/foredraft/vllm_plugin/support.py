"""Which versions and settings of vLLM the plugin works with. The others are refused at start.

vLLM 0.34 removed custom proposers, with the V1 model runner that called them. MineDraft's drafts reach the model
through a null proposer before that version, and through a worker class from it on.
"""

import re
from importlib import import_module
from typing import TYPE_CHECKING, Any

from foredraft.errors import ForedraftError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SCHEDULER = "foredraft.vllm_plugin.MineDraftScheduler"
WORKER = "foredraft.vllm_plugin.MineDraftWorker"
NULL_PROPOSER = "foredraft.vllm_plugin.NullProposer"
NO_TOKEN = -1
"""Fills vLLM's unused draft slots. It gives some new requests whole drafts of these, to keep its batch uniform."""

_OLDEST, _NEWEST = (0, 32), (0, 35)  # as in the `vllm` extra
_LAST_WITH_PROPOSERS = (0, 33)


def check_version(version: str, class_name: str) -> None:
    """vLLM's scheduler, worker and proposer interfaces are not public, and any release may change them."""
    oldest = (0, 34) if class_name.endswith("Worker") else _OLDEST
    newest = _LAST_WITH_PROPOSERS if class_name.endswith("Proposer") else _NEWEST
    if not oldest <= _release(version) <= newest:
        first, last = (".".join(map(str, each)) for each in (oldest, newest))
        raise ForedraftError(f"{class_name} does not support vLLM {version}; it needs one from {first} to {last}.")


def has_proposers() -> bool:
    return _release(import_module("vllm").__version__) <= _LAST_WITH_PROPOSERS


def minedraft_arguments(length: int) -> dict[str, Any]:
    """The arguments of `vllm.LLM` that turn MineDraft on in the installed vLLM, all but `additional_config`."""
    if has_proposers():
        speculation = {"method": "custom_class", "model": NULL_PROPOSER, "num_speculative_tokens": length}
        return {"scheduler_cls": SCHEDULER, "speculative_config": speculation}
    return {
        "scheduler_cls": SCHEDULER,
        "worker_cls": WORKER,
        "async_scheduling": False,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": length},
    }


def check_engine(config: "VllmConfig") -> None:
    """What all of the plugin's classes need."""
    parallel = config.parallel_config
    _refuse_any(
        {
            "async_scheduling is not supported; pass --no-async-scheduling": config.scheduler_config.async_scheduling,
            "The V2 model runner has no custom proposers; set VLLM_USE_V2_MODEL_RUNNER=0": (
                has_proposers() and config.use_v2_model_runner
            ),
            "pipeline_parallel_size above 1 is not supported; use tensor_parallel_size": (
                parallel.pipeline_parallel_size > 1
            ),
            "data_parallel_size above 1 is not supported; start a server for each replica": (
                parallel.data_parallel_size > 1
            ),
            # Every rank would schedule for itself, and measured times differ between ranks.
            "distributed_executor_backend='external_launcher' is not supported; use mp or ray": (
                parallel.distributed_executor_backend == "external_launcher"
            ),
            "num_speculative_tokens_per_batch_size is not supported; leave it out, as drafts are sized by timing": (
                config.speculative_config.num_speculative_tokens_per_batch_size
            ),
        }
    )


def check_minedraft(config: "VllmConfig") -> None:
    """The scheduler works only together with the null proposer or the worker, and they only with it."""
    speculation, model = config.speculative_config, config.model_config
    refusals: dict[str, object]
    if has_proposers():
        refusals = {
            f"MineDraft needs speculative_config with method 'custom_class' and model '{NULL_PROPOSER}'": (
                speculation is None or speculation.model != NULL_PROPOSER
            )
        }
    else:
        refusals = {
            "MineDraft needs speculative_config with method 'ngram'": speculation is None
            or speculation.method != "ngram",
            f"MineDraft needs worker_cls '{WORKER}'": config.parallel_config.worker_cls != WORKER,
            "enable_adaptive_verification is not supported; leave it out, as drafts are sized by timing": (
                speculation and speculation.enable_adaptive_verification
            ),
        }
    refusals |= {
        f"MineDraft needs scheduler_cls '{SCHEDULER}'": config.scheduler_config.scheduler_cls is None,
        # Such layers need to know how many drafts a request kept, which vLLM can forget when it sits out a step.
        f"MineDraft does not support the recurrent layers of {model.model}; run it without the plugin": (
            model.is_hybrid or model.is_attention_free
        ),
    }
    _refuse_any(refusals)
    check_engine(config)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _refuse_any(refusals: dict[str, object]) -> None:
    for message, applies in refusals.items():
        if applies:
            raise ForedraftError(f"{message}.")
