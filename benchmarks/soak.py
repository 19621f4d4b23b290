"""Loads a server over its three chat protocols, drops some streams, and checks every reply against the Python API's.

python benchmarks/soak.py MODEL [--requests 2000] [--clients 32]
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter

import httpx
import psutil

from foredraft import LLM, SamplingParams
from foredraft.data.prompts import BUILT_IN, read_prompts

CASES = 96
PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
LAST_LINES = ("data: [DONE]", "event: response.completed", "event: response.incomplete", "event: message_stop")
MOST_GROWTH = 20e6  # The bytes by which resident memory may grow in the second half of the run.


def make_cases(model):
    """Return request bodies, each with the reply that plain decoding gives to it alone."""
    prompts = [prompt.opening() for prompt in read_prompts(BUILT_IN)]
    prompts, cases = sorted(prompts, key=lambda messages: len(str(messages)))[:12], []
    with LLM(model, method="plain") as llm:
        for seed in range(CASES):
            messages = prompts[seed % len(prompts)]
            settings = {"seed": seed, "temperature": (0, 0.7, 1)[seed // 12 % 3], "max_tokens": 8 + seed % 25}
            [result] = llm.chat(messages, SamplingParams(**settings))
            cases.append(({"messages": messages, **settings}, result.text))
    return cases


async def ask(client, path, body, expected, manner):
    if path == "/v1/responses":
        body = {"input" if name == "messages" else name: value for name, value in body.items()}
    if manner == "whole":
        reply = (await client.post(path, json=body)).raise_for_status().json()
        return "right" if whole_text(reply) == expected else "wrong"
    text, longer = "", {"max_tokens": 500} if manner == "drop" else {}
    async with client.stream("POST", path, json=body | longer | {"stream": True}) as response:
        async for line in response.raise_for_status().aiter_lines():
            if line in LAST_LINES:
                return "right" if text == expected else "wrong"
            if line.startswith("data: "):
                text += new_text(json.loads(line[6:]))
            if manner == "drop" and text:
                return "dropped" if expected.startswith(text) or text.startswith(expected) else "wrong"
    return "lost"


def whole_text(reply):
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"]
    parts = reply["content"] if "content" in reply else [part for item in reply["output"] for part in item["content"]]
    return "".join(part["text"] for part in parts)


def new_text(event):
    match event:
        case {"choices": [{"delta": {"content": text}}]} | {"delta": {"text": text}} | {"delta": str(text)}:
            return text
    return ""


async def soak(url, server, cases, arguments):
    numbers, outcomes, memory = iter(range(arguments.requests)), Counter(), []
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:

        async def one_client():
            for number in numbers:
                manner = "drop" if number % 10 == 9 else "whole" if number % 10 < 3 else "stream"
                try:
                    outcomes[await ask(client, PATHS[number % 3], *random.Random(number).choice(cases), manner)] += 1
                except (httpx.HTTPError, KeyError):
                    outcomes["lost"] += 1
                if outcomes.total() % (arguments.requests // 10) == 0:
                    memory.append(server.memory_info().rss)

        await asyncio.gather(*(one_client() for _ in range(arguments.clients)))
        await asyncio.sleep(2)
        [held] = re.findall(r"^foredraft_cache_pages_used\S* (\S+)", (await client.get("/metrics")).text, re.MULTILINE)
    return outcomes, float(held), memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    cases = make_cases(arguments.model)
    command = [sys.executable, "-m", "foredraft", "serve", "-m", arguments.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if "Serving" in line)
            started = time.monotonic()
            outcomes, held, memory = asyncio.run(soak(url, psutil.Process(server.pid), cases, arguments))
        finally:
            server.terminate()
    print(f"{dict(outcomes)} in {time.monotonic() - started:.0f} s; {held:.0f} pages still held")
    print("Memory after each tenth, MB:", *(round(each / 1e6) for each in memory))
    if outcomes["wrong"] or outcomes["lost"] or held or memory[-1] - memory[len(memory) // 2] > MOST_GROWTH:
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
