"""Which versions and settings of vLLM the plugin works with. The others are refused at start.

vLLM 0.34 removed custom proposers, with the V1 model runner that called them. Drafts reach the model through a
proposer before that version, and through a worker class from it on.
"""

import logging
import re
from importlib import import_module
from typing import TYPE_CHECKING, Any

from foredraft.errors import ForedraftError
from foredraft.vllm_plugin.interfaces import missing_interfaces
from foredraft.vllm_plugin.placement import place
from foredraft.vllm_plugin.settings import PluginSettings, read_settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SCHEDULER = "foredraft.vllm_plugin.MineDraftScheduler"
WORKER = "foredraft.vllm_plugin.MineDraftWorker"
NULL_PROPOSER = "foredraft.vllm_plugin.NullProposer"
NO_TOKEN = -1
"""The filler in vLLM's unused draft slots. Some new requests get a whole draft of it, to keep the batch uniform."""

_OLDEST, _NEWEST_TESTED = (0, 32), (0, 36)  # These match the `vllm` extra in pyproject.toml.
_LAST_WITH_PROPOSERS = (0, 33)


def check_version(version: str, class_name: str) -> None:
    """Refuses a vLLM that is known not to work. One that is newer than any tested is judged by its interfaces."""
    is_worker, is_proposer, release = class_name.endswith("Worker"), class_name.endswith("Proposer"), _release(version)
    oldest, newest = (0, 34) if is_worker else _OLDEST, _LAST_WITH_PROPOSERS if is_proposer else _NEWEST_TESTED
    if oldest <= release <= newest:
        return
    first, last = (".".join(map(str, each)) for each in (oldest, newest))
    refusal, remedy = f"{class_name} does not support vLLM {version}", f"install one from {first} to {last}"
    if release < oldest or is_proposer:
        raise ForedraftError(f"{refusal}; {remedy}.")
    if missing := missing_interfaces(for_worker=is_worker):
        raise ForedraftError(f"{refusal}, which lacks {', '.join(missing)}; {remedy}, or a newer foredraft.")
    logging.getLogger("vllm.foredraft").warning(
        "%s has not been tested with vLLM %s; if it fails, %s.", class_name, version, remedy
    )


def has_proposers() -> bool:
    """Returns True if the installed vLLM still loads custom proposers."""
    return _release(import_module("vllm").__version__) <= _LAST_WITH_PROPOSERS


def drafter_arguments(drafter: str, length: int) -> dict[str, Any]:
    """Returns the `vllm.LLM` arguments that select "MineDraft", "Lookup" or "SmallModel" in the installed vLLM."""
    minedraft = drafter == "MineDraft"
    arguments: dict[str, Any] = {"scheduler_cls": SCHEDULER} if minedraft else {}
    if has_proposers():
        proposer = NULL_PROPOSER if minedraft else f"{__package__}.{drafter}Proposer"
        speculation = {"method": "custom_class", "model": proposer, "num_speculative_tokens": length}
        return arguments | {"speculative_config": speculation}
    return arguments | {
        "worker_cls": f"{__package__}.{drafter}Worker",
        "async_scheduling": False,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": length},
    }


def checked_settings(config: "VllmConfig", *, needs_draft: bool) -> PluginSettings:
    """Returns the plugin's settings, after refusing all that can be refused before the target has loaded."""
    _check_engine(config)
    settings, parallel = read_settings(config.additional_config, needs_draft=needs_draft), config.parallel_config
    if needs_draft and parallel.nnodes == 1 and not parallel.use_ray:  # Otherwise the drafter may see other GPUs.
        place(settings, config)
    return settings


def _check_engine(config: "VllmConfig") -> None:
    """Refuses the vLLM settings that none of the plugin's classes can work with."""
    parallel, speculation = config.parallel_config, config.speculative_config
    if has_proposers():
        _refuse_any(
            {"The V2 model runner has no custom proposers; set VLLM_USE_V2_MODEL_RUNNER=0": config.use_v2_model_runner}
        )
    else:
        _refuse_any(
            {
                f"{parallel.worker_cls} needs speculative_config with method 'ngram'": (
                    speculation is None or speculation.method != "ngram"
                ),
                "enable_adaptive_verification is not supported; leave it out, as drafts are sized by timing": (
                    speculation and speculation.enable_adaptive_verification
                ),
                "prefill_skip_draft_verification is not supported; start a prefill instance without the plugin": (
                    getattr(speculation, "prefill_skip_draft_verification", False)  # It is new in 0.36.
                ),
            }
        )
        _refuse_recurrent_layers(config)
    _refuse_any(
        {
            "async_scheduling is not supported; pass --no-async-scheduling": config.scheduler_config.async_scheduling,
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
                speculation.num_speculative_tokens_per_batch_size
            ),
        }
    )


def check_minedraft(config: "VllmConfig") -> None:
    """Refuses a config that has only one of MineDraft's two parts: the scheduler, and its worker or proposer."""
    speculation = config.speculative_config
    _refuse_any(
        {
            f"MineDraft needs speculative_config with method 'custom_class' and model '{NULL_PROPOSER}'": (
                has_proposers() and (speculation is None or speculation.model != NULL_PROPOSER)
            ),
            f"MineDraft needs worker_cls '{WORKER}'": (
                not has_proposers() and config.parallel_config.worker_cls != WORKER
            ),
            f"MineDraft needs scheduler_cls '{SCHEDULER}'": config.scheduler_config.scheduler_cls is None,
        }
    )
    _refuse_recurrent_layers(config)
    _check_engine(config)


def _refuse_recurrent_layers(config: "VllmConfig") -> None:
    """Refuses a target with recurrent layers.

    Such layers need a request's count of accepted tokens, which vLLM can lose in a step that verifies no draft for it.
    """
    model = config.model_config
    if model.is_hybrid or model.is_attention_free:
        raise ForedraftError(f"The plugin does not support the recurrent layers of {model.model}; run it without.")


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _refuse_any(refusals: dict[str, object]) -> None:
    for message, applies in refusals.items():
        if applies:
            raise ForedraftError(f"{message}.")
