"""A call, its result and the answer, under the real chat template of each family."""

import pytest
from round_trips import REPLIES, assert_round_trip
from scripts import Script, save_model_with_markers
from serving import serving

from foredraft import LLM


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("Qwen3.5-4B", "qwen3.5"),
        ("Qwen3-Coder", "qwen-xml"),
        ("google-gemma-4-31B-it", "gemma4"),
        ("openai-gpt-oss-120b", "harmony"),
        ("LFM2.5-Instruct", "lfm"),
        ("LFM2.5-8B-A1B", "lfm"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "ministral"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral-json"),
        ("Qwen-Qwen3-0.6B", "qwen3"),
        ("meta-llama-Llama-3.2-3B-Instruct", "llama3"),
        ("ibm-granite-granite-3.3-2B-Instruct", "granite"),
        ("microsoft-Phi-3.5-mini-instruct", "hermes"),
    ],
)
def test_round_trip(llama_source, tmp_path, monkeypatch, template, reply):
    text = (llama_source / f"models/templates/{template}.jinja").read_text()
    llm = LLM(save_model_with_markers(tmp_path, text), method="plain")
    with serving(llm) as server:
        assert_round_trip(server, Script(monkeypatch, llm), REPLIES[reply])
