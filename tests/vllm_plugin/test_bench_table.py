"""The figures of the plugin's benchmark, against an imitation of vLLM whose timings are known."""

import os
import subprocess
import sys

import pytest

IMITATION = """
from types import SimpleNamespace as Fields

__version__ = "0.32.0"
SamplingParams = Fields


class LLM:
    def __init__(self, **arguments):
        self.gap = 0.05 if "speculative_config" in arguments else 0.1
        self.calls = 0
        core = Fields(engine_core=Fields(scheduler=None), shutdown=lambda: None)
        self.llm_engine = Fields(engine_core=core)

    def chat(self, conversations, params, use_tqdm):
        self.calls += 1
        times = Fields(queued_ts=50, first_token_ts=51, last_token_ts=51 + self.gap * (params.max_tokens - 1))
        reply = Fields(token_ids=range(params.max_tokens))
        return [Fields(metrics=times, prompt_token_ids=[0], outputs=[reply]) for _ in conversations]

    def get_metrics(self):
        counts = {"accepted": 100 + self.calls, "draft": 100 + 4 * self.calls} if self.gap < 0.1 else {}
        return [Fields(name=f"vllm:spec_decode_num_{name}_tokens", value=value) for name, value in counts.items()]
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it needs two cores to pin")
def test_the_figures_follow_from_vllms_timings(tmp_path):
    (tmp_path / "vllm.py").write_text(IMITATION)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "foredraft.vllm_plugin.bench", "--requests=2", "--max-tokens=21", "--rounds=2"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    # 42 tokens take 3 seconds, or 2 with drafts. The counts from before the first round are left out.
    assert lines[2:4] == [
        "| plain | 14.0 | 1.00x | 3.0 | 3.0 | 100 | 100 |  |  | 4/4 |",
        "| draft_model | 21.0 | 1.50x | 2.0 | 2.0 | 50 | 50 | 25% |  | 4/4 |",
    ]
    assert [line.split(" | ")[0] for line in lines[4:]] == ["| plugin", "| plugin, not adaptive"]
