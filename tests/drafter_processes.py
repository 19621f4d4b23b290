"""The vLLM plugin's drafter, started without vLLM."""

from foredraft.vllm_plugin.drafter_client import DrafterClient
from foredraft.vllm_plugin.messages import Start
from foredraft.vllm_plugin.placement import Placement
from foredraft.vllm_plugin.planner import Planner
from foredraft.vllm_plugin.settings import PluginSettings

GPU = Placement("cuda:1", "0")


def start_for(target, placement=None, max_requests=8, **settings):
    """By default the target drafts for itself, on the CPU."""
    return Start(
        settings=PluginSettings(**{"draft": str(target), "deadline": 60, **settings}),
        placement=placement or Placement(),
        tokenizer=str(target),
        tokenizer_revision=None,
        vocabulary=256,
        max_requests=max_requests,
        max_context=512,
        max_draft_tokens=3,
    )


def launch(target, placement=None, **settings):
    planner = Planner(3, adaptive=True, may_overlap=True)
    return DrafterClient(start_for(target, placement, **settings), planner, may_share=lambda key: False)
