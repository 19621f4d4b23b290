"""Times a server's first token after a restart and after a load, and measures its memory with no model loaded.

    python benchmarks/restart.py SmolLM3-3B-Q4_K_M.gguf spec_bench.jsonl

Each round has a system prompt of its own, made from the prompt file. The cases take turns, and medians are printed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

COMMAND = [sys.executable, "-m", "foredraft"]
QUESTION = "What is the second text about?"


@contextmanager
def server():
    with subprocess.Popen([*COMMAND, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
                time.sleep(3)
                yield client, psutil.Process(process.pid)
        finally:
            process.terminate()
            process.communicate()


def first_token(client, system=None):
    """Returns the seconds, the load included, and the reply."""
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": QUESTION}]
    body = {"model": "timed", "messages": messages, "max_tokens": 24, "seed": 1, "stream": True}
    started = time.perf_counter()
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        events = ((time.perf_counter(), line) for line in response.iter_lines() if line.startswith("data: {"))
        arrivals, lines = zip(*events, strict=True)
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines]
    return arrivals[0] - started, "".join(
        (each.get("reasoning") or "") + (each.get("content") or "") for each in deltas
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts = sorted((json.loads(line)["turns"][0] for line in arguments.prompts.read_text().splitlines()), key=len)
    generate = [*COMMAND, "generate", "timed", QUESTION, "--max-tokens", "1", "--no-stdin"]
    figures = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.toml").write_text(f"models.timed = {json.dumps(arguments.model)}")
        os.environ |= {"FOREDRAFT_CACHE": folder, "FOREDRAFT_CONFIG": f"{folder}/config.toml"}
        subprocess.run(generate, check=True)
        for _ in range(arguments.rounds):
            with server() as (client, _):
                text = "\n\n".join(texts.pop() for _ in range(12))
                tokens = client.post("/tokenize", json={"model": "timed", "content": text}).json()["tokens"]
                cut = {"model": "timed", "tokens": tokens[: arguments.tokens]}
                system = client.post("/detokenize", json=cut).json()["content"]
            replies = set()
            for case in ("cold, s", "warm, s"):
                with server() as (client, _):
                    seconds, reply = first_token(client, system)
                figures[case].append(seconds)
                replies.add(reply)
            assert len(replies) == 1, replies

            started = time.perf_counter()
            subprocess.run(generate, check=True, capture_output=True)
            figures["generate, s"].append(time.perf_counter() - started)
            with server() as (client, process):
                figures["not loaded, s"].append(first_token(client)[0])
                client.post("/api/generate", json={"model": "timed", "keep_alive": 0})
                time.sleep(4)
                resident = sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
                figures["all unloaded, MB"].append(resident / 1e6)
    for name, values in figures.items():
        print(f"{name:18}{statistics.median(values):7.2f}   ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
