"""Serves a model with OpenVINO GenAI through as much of OpenAI's chat protocol as the benchmark uses.

OpenVINO GenAI is a library without a server. This file runs in its environment, and so imports nothing of foredraft.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

sys.modules["openvino_telemetry"] = None  # OpenVINO sends no usage reports if it cannot import this package.

import openvino_genai as genai  # noqa: E402

_PREFILL_CHUNK = 1 << 16  # A prompt is read in one pass, as in the library's own setting for a single request.


class _FirstText(genai.StreamerBase):
    """Passes on the start of a reply as soon as there is one.

    The benchmark needs only the times of the first token and of the last, so the rest is decoded once, at the end.
    """

    def __init__(self, tokenizer: genai.Tokenizer, send: Callable[[str], None]) -> None:
        super().__init__()
        self.tokens: list[int] = []
        self.sent = ""
        self._tokenizer, self._send = tokenizer, send

    def write(self, tokens: int | list[int]) -> genai.StreamingStatus:
        self.tokens += tokens if isinstance(tokens, list) else [tokens]
        if not self.sent:
            self.sent = self._tokenizer.decode(self.tokens).rstrip("\ufffd")
            self._send(self.sent)
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        self._send(self._tokenizer.decode(self.tokens).removeprefix(self.sent))


class _Model:
    def __init__(self, arguments: argparse.Namespace) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, _PREFILL_CHUNK
        threads = {"INFERENCE_NUM_THREADS": arguments.threads}
        properties = {"scheduler_config": scheduler, **threads}
        self._speculation = {"num_assistant_tokens": arguments.draft_tokens} if arguments.draft_tokens else {}
        if arguments.draft:
            properties["draft_model"] = genai.draft_model(arguments.draft, "CPU", **threads)
        elif arguments.ngram:
            properties["prompt_lookup"] = True
            self._speculation["max_ngram_size"] = arguments.ngram
        self._pipeline = genai.LLMPipeline(arguments.model, "CPU", **properties)
        self._tokenizer = self._pipeline.get_tokenizer()

    def answer(self, request: dict[str, Any], send: Callable[[str], None]) -> dict[str, int]:
        """Decode greedily, as every suite with this peer does. Returns the reply's `usage`."""
        text = self._tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)
        prompt = self._tokenizer.encode(text, add_special_tokens=False)
        settings = {"max_new_tokens": request["max_tokens"], "do_sample": False, "repetition_penalty": 1.0}
        result = self._pipeline.generate(
            prompt, streamer=_FirstText(self._tokenizer, send), **settings, **self._speculation
        )
        return {"prompt_tokens": prompt.input_ids.shape[1], "completion_tokens": len(result.tokens[0])}


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def __init__(self, model: _Model, *connection: Any) -> None:
        self._model = model
        super().__init__(*connection)

    def do_GET(self) -> None:
        """One answer does for both the health check and the list of models."""
        self._start("application/json")
        self.wfile.write(json.dumps({"data": [{"id": "openvino"}]}).encode())

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._start("text/event-stream")
        usage = self._model.answer(request, lambda text: self._event(choices=[{"delta": {"content": text}}]))
        self._event(usage=usage, choices=[{"finish_reason": "stop"}])

    def _start(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _event(self, **chunk: object) -> None:
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder that optimum-intel exported")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--draft-tokens", type=int)
    parser.add_argument("--draft", help="draft with the model in this folder")
    parser.add_argument("--ngram", type=int, help="draft by looking up so many tokens")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    HTTPServer((arguments.host, arguments.port), partial(_Handler, _Model(arguments))).serve_forever()


if __name__ == "__main__":
    main()
