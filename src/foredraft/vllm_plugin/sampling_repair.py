"""Repairs for vLLM on CPUs without Triton, where any speculation breaks sampling in two ways.

First, the fallback for one kernel writes each draft token's temperature, top-k and top-p into a temporary copy, so the
output is garbage. Second, a step without drafts stops the engine if a request sets top-k.
"""

import logging

import torch
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

_log = logging.getLogger("vllm.foredraft")


def repair_cpu_sampling() -> None:
    """Probes vLLM for each fault, and replaces a function only if its probe fails."""
    probe = torch.tensor([0.37, 0.81]), torch.tensor([1, 3], dtype=torch.int32), 3
    if not torch.equal(rejection_sampler.expand_batch_to_tokens(*probe), _expand_batch_to_tokens(*probe)):
        rejection_sampler.expand_batch_to_tokens = _expand_batch_to_tokens
        _log.info("Replaced vLLM's expand_batch_to_tokens, which loses the temperature on this CPU build.")
    try:
        rejection_sampler.apply_top_k_top_p(torch.empty(0, 2), torch.empty(0, dtype=torch.int32), None)
    except RuntimeError:
        rejection_sampler.apply_top_k_top_p = _apply_top_k_top_p
        _log.info("Wrapped vLLM's apply_top_k_top_p, which fails on a step without drafts on this CPU build.")


def _apply_top_k_top_p(logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None) -> torch.Tensor:
    return apply_top_k_top_p(logits, k, p) if len(logits) else logits


def _expand_batch_to_tokens(
    x: torch.Tensor, cu_num_tokens: torch.Tensor, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Repeats each request's value in `x` [requests] for each of its draft tokens, and returns [num_tokens].

    `cu_num_tokens` [requests] holds the cumulative numbers of draft tokens.
    """
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)
