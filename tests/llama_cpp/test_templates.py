"""Round trips and generated histories, under the real chat templates of each family."""

import histories
import pytest
from histories import has_later_system, has_result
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


@pytest.mark.parametrize(
    ("template", "open_turn", "reasons", "misread"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", histories.CHATML, False, []),
        ("Qwen-Qwen3-0.6B", histories.CHATML, True, []),
        ("Qwen3-Coder", histories.CHATML, False, []),
        ("Qwen3.5-4B", histories.CHATML, True, []),
        ("HuggingFaceTB-SmolLM3-3B", histories.CHATML, True, [has_result]),
        ("LFM2-8B-A1B", histories.CHATML, False, []),
        ("LFM2.5-Instruct", histories.CHATML, False, []),
        ("LFM2.5-8B-A1B", histories.CHATML, True, []),
        ("google-gemma-2-2b-it", histories.GEMMA3, False, [has_later_system, has_result]),
        ("google-gemma-4-31B-it", histories.GEMMA4, True, []),
        ("google-gemma-4-31B-it-interleaved", histories.GEMMA4, True, [has_result]),
        ("ibm-granite-granite-3.3-2B-Instruct", histories.GRANITE, True, []),
        ("ibm-granite-granite-4.1", histories.GRANITE, False, []),
        ("openai-gpt-oss-120b", histories.HARMONY, True, []),
        ("muse-glimmer", histories.HARMONY, True, []),
        ("meta-llama-Llama-3.2-3B-Instruct", histories.LLAMA3, False, [has_later_system]),
        ("mistralai-Mistral-Nemo-Instruct-2407", histories.MISTRAL, False, []),
        ("Mistral-Small-3.2-24B-Instruct-2506", histories.MISTRAL, False, [has_later_system]),
        ("unsloth-mistral-Devstral-Small-2507", histories.MISTRAL, False, []),
        ("mistralai-Ministral-3-14B-Reasoning-2512", histories.MISTRAL, True, []),
        ("microsoft-Phi-3.5-mini-instruct", histories.PHI3, False, []),
    ],
)
def test_any_history_renders(llama_source, tmp_path, template, open_turn, reasons, misread):
    text = (llama_source / f"models/templates/{template}.jinja").read_text()
    histories.check_histories(tmp_path, text, open_turn, 300, reasons=reasons, misread=misread)
