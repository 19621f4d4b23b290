"""The server that `make bench` puts around OpenVINO GenAI, with an imitation of that library and the real client."""

import runpy
import sys
import threading
from argparse import Namespace
from contextlib import closing
from functools import partial
from http.server import HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft.bench.contender import Sampling
from foredraft.bench.peer import Peer
from foredraft.bench.settings import parse_peer
from foredraft.data.prompts import Prompt

SCRIPT = Path(__file__).parents[2] / "benchmarks/results/openvino_server.py"


class EchoPipeline:
    """Its tokens are bytes, and its reply is the prompt. It is its own tokenizer."""

    def __init__(self, calls, model, device, **properties):
        self.calls = calls
        calls.append(properties)

    def get_tokenizer(self):
        return self

    def apply_chat_template(self, messages, add_generation_prompt):
        return messages[-1]["content"]

    def encode(self, text, add_special_tokens):
        return SimpleNamespace(input_ids=np.array([list(text.encode())]))

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")

    def generate(self, prompt, streamer, **settings):
        self.calls.append(settings)
        first, *rest = tokens = prompt.input_ids[0, : settings["max_new_tokens"]].tolist()
        streamer.write(first)
        streamer.write(rest)
        streamer.end()
        return SimpleNamespace(tokens=[tokens])


@pytest.mark.parametrize(("prompt", "expected"), [("abcdefg", "abcde"), ("éabcdef", "éabc")])
def test_a_reply_arrives_whole_with_its_counts(monkeypatch, prompt, expected):
    calls = []
    library = SimpleNamespace(
        StreamerBase=object,
        Tokenizer=object,
        StreamingStatus=SimpleNamespace(RUNNING=0),
        SchedulerConfig=SimpleNamespace,
        LLMPipeline=partial(EchoPipeline, calls),
    )
    monkeypatch.setitem(sys.modules, "openvino_genai", library)
    monkeypatch.setitem(sys.modules, "openvino_telemetry", "would send reports")
    script = runpy.run_path(str(SCRIPT))
    assert sys.modules["openvino_telemetry"] is None

    model = script["_Model"](Namespace(model="folder", threads=2, draft_tokens=4, draft=None, ngram=3))
    with HTTPServer(("127.0.0.1", 0), partial(script["_Handler"], model)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with closing(Peer(parse_peer(f"http://127.0.0.1:{server.server_port}"))) as peer:
            attempt = peer.attempt([Prompt((prompt,))], [0], Sampling(max_tokens=5, temperature=0, seed=0))
        server.shutdown()
    [[reply]] = attempt.replies
    assert (reply.text, len(reply.arrivals), reply.prompt_tokens) == (expected, 5, len(prompt.encode()))
    assert calls[0]["prompt_lookup"]
    assert not calls[0]["scheduler_config"].enable_prefix_caching
    assert (calls[-1]["num_assistant_tokens"], calls[-1]["max_ngram_size"]) == (4, 3)
