"""MineDraft through `vllm serve` and the openai client, with vLLM's usual processes and the default settings."""

import contextlib
import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
from vllm_engines import BACKLOG, COMMON, TARGET, conversation, minedraft


def flags(arguments):
    for name, value in arguments.items():
        yield f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        if not isinstance(value, bool):
            yield value if isinstance(value, str) else json.dumps(value)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def server(plain, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = COMMON | minedraft() | {"host": "127.0.0.1", "port": port}
    log = tmp_path_factory.mktemp("serve") / "log"
    with log.open("w") as output:
        process = psutil.Popen(
            [Path(sys.executable).with_name("vllm"), "serve", TARGET, *flags(arguments)],
            env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "HF_HUB_OFFLINE": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    url = f"http://127.0.0.1:{port}"
    try:
        wait_until(lambda: process.poll() is not None or "Application startup complete" in log.read_text())
        assert process.poll() is None, log.read_text()
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
            yield SimpleNamespace(process=process, log=log, url=url, client=client)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()


def ask(server, question, stream=False, **settings):
    return server.client.chat.completions.create(
        model=TARGET, messages=conversation(question), stream=stream, extra_body={"temperature": 0, **settings}
    )


def metric(server, name):
    return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", httpx.get(f"{server.url}/metrics").text, re.MULTILINE)[1])


def test_concurrent_clients_get_the_plain_text_while_one_hangs_up(server, plain):
    with ThreadPoolExecutor(len(BACKLOG)) as clients:
        with ask(server, "Tell me a long story.", stream=True, max_tokens=200, ignore_eos=True) as stream:
            replies = clients.map(lambda case: ask(server, case[0], **case[1]).choices[0].message.content, BACKLOG)
            for _ in range(6):
                next(stream)
        assert list(replies) == plain
    assert metric(server, "spec_decode_num_accepted_tokens_total") > 0
    wait_until(lambda: metric(server, "num_requests_running") == 0)
    assert metric(server, "generation_tokens_total") < 100 + sum(case["max_tokens"] for _, case in BACKLOG)


def test_sampling_stays_within_top_k(server):
    settings = {"temperature": 0.8, "top_k": 2, "logprobs": True, "top_logprobs": 2, "max_tokens": 24, "seed": 0}
    choices = ask(server, "Tell me a story.", n=3, **settings).choices
    assert len({choice.message.content for choice in choices}) > 1
    for token in (token for choice in choices for token in choice.logprobs.content):
        assert token.token in [each.token for each in token.top_logprobs]


def test_it_listens_on_loopback_only(server):
    processes = [server.process, *server.process.children(recursive=True)]
    sockets = [connection for process in processes for connection in process.net_connections("inet")]
    assert sockets
    assert [
        each for each in sockets if not ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")).is_loopback
    ] == []


def test_shutdown_leaves_no_process(server):
    """This ends the shared server, so it comes last."""
    processes = server.process.children(recursive=True)
    assert int(re.search(r"Drafting with \S+ in process (\d+)", server.log.read_text())[1]) in [
        p.pid for p in processes
    ]
    server.process.terminate()
    _, alive = psutil.wait_procs([server.process, *processes], timeout=60)
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
