"""Real servers on loopback, in this process or as the command."""

import contextlib
import json
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from foredraft import LLM
from foredraft.server.app import make_app
from foredraft.server.local import Server as Uvicorn
from foredraft.server.local import bind
from foredraft.server.settings import ServerSettings

NAME = "tiny"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "logit_bias": {"122": 100}}  # "zzz..."
PATIENCE = 60
# No test speaks TLS. Without a context, each new client would load all the system's certificates.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@dataclass
class Server:
    url: str
    llm: LLM | None = None
    process: subprocess.Popen | None = None

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=NO_CERTIFICATES)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(verify=NO_CERTIFICATES),
        )

    def chat(self, messages=HELLO, extra=None, **fields):
        return self.client.chat.completions.create(model=NAME, messages=messages, extra_body=extra, **fields)

    def complete(self, prompt="Once", extra=None, **fields):
        return self.client.completions.create(model=NAME, prompt=prompt, extra_body=extra, **fields)

    def send(self, body, path="/v1/completions", length=None):
        """Returns the connection, with nothing read from it."""
        url, content = httpx.URL(self.url), json.dumps(body).encode()
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((url.host, url.port))
        head = f"POST {path} HTTP/1.1\r\nHost: here\r\nContent-Length: {length or len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection

    def metric(self, name, **labels):
        samples = (
            each for family in text_string_to_metric_families(self.http.get("/metrics").text) for each in family.samples
        )
        [value] = [s.value for s in samples if s.name == f"foredraft_{name}" and labels.items() <= s.labels.items()]
        return value

    def wait_until_idle(self):
        wait_for(lambda: not any(map(self.metric, ("samples_running", "samples_waiting", "cache_pages_used"))))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def serving(llm, **options):
    settings = ServerSettings(**{"names": [NAME], "port": 0} | options)
    with llm, bind(settings) as listener:
        listener.listen()
        server = Uvicorn(make_app(llm._runtime, settings), settings)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        served = Server(settings.url(listener.getsockname()[1]), llm)
        thread.start()
        try:
            with served.http, served.client:
                yield served
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()


@contextlib.contextmanager
def command(model, *options, **popen):
    """Without a model, it serves those among the options, or else all."""
    arguments = ["serve", "--port", 0, *(["-m", model, "--served-model-name", NAME] if model else []), *options]
    line = [sys.executable, "-m", "foredraft", *map(str, arguments)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving .+ at (\S+)\n", said)):
                said += (more := process.stderr.readline())
                assert more, said
            served = Server(found[1], process=process)
            with served.http, served.client:
                yield served
        finally:
            process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=PATIENCE)
            process.kill()
