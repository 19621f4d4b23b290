"""A small OpenAI-compatible server on the loopback interface. It answers with the words of the last message."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockPeer(ThreadingHTTPServer):
    request_queue_size = 64
    models = ("mock-model",)
    key = None
    most_words = 1000
    """A conversation with more is refused."""
    strict = False
    """Refuses fields that are not OpenAI's."""
    usage = True
    cached_tokens = 0
    timings = None
    prefix = ""
    """Goes before every word, to make one peer's text differ from another's."""

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []

    def before_reply(self, body):
        """Replace this to watch requests or hold them up. A true result drops the connection."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health":
            self.answer(200, {"status": "ok"})
        elif self.admitted("/v1/models"):
            self.answer(200, {"data": [{"id": model} for model in self.server.models]})

    def do_POST(self):
        peer, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.admitted("/v1/chat/completions"):
            return
        peer.bodies.append(body)
        length = sum(len(message["content"].split(" ")) for message in body["messages"])
        if peer.strict and "top_k" in body:
            self.answer(400, {"error": {"message": "Unrecognized request argument: top_k"}})
        elif length > peer.most_words:
            self.answer(400, {"error": {"message": f"{length} tokens exceed\nthe context"}})
        elif not peer.before_reply(body):
            self.stream(body["messages"][-1]["content"].split(" ")[: body["max_tokens"]], length)

    def stream(self, words, length):
        peer = self.server
        deltas = [{"role": "assistant", "content": None}, *({"content": f"{peer.prefix}{word} "} for word in words)]
        chunks = [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas]
        chunks.append({"choices": [{"delta": {}, "finish_reason": "length"}]})
        if peer.usage:
            usage = {"prompt_tokens": length, "completion_tokens": len(words)}
            usage["prompt_tokens_details"] = {"cached_tokens": peer.cached_tokens}
            chunks.append({"choices": [], "usage": usage, "timings": peer.timings})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b": keep-alive\r\n\r\n")
        for event in [*(json.dumps(chunk, ensure_ascii=False) for chunk in chunks), "[DONE]"]:
            self.wfile.write(f"data: {event}\r\n\r\n".encode())

    def admitted(self, path):
        offered = self.headers.get("Authorization")
        if self.path != path:
            self.answer(404, {"detail": "Not Found"})
        elif offered != (self.server.key and f"Bearer {self.server.key}"):
            self.answer(401, {"error": {"message": f"Incorrect API key: {offered}"}})
        else:
            return True
        return False

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(**settings):
    with MockPeer() as peer:
        vars(peer).update(settings)
        threading.Thread(target=peer.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield peer
        finally:
            peer.shutdown()
