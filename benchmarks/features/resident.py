"""Requests to a loaded model, through the Python API and each of the server's protocols. Replies are streamed.

The baseline is the bare engine, which decodes one greedy sample of as many tokens from the same token ids. Both find
the prompt in the prefix cache unless the feature forbids it, so that prefill does not hide the cost of a feature.
"""

import json
from collections.abc import Iterator
from functools import cached_property, partial
from http.client import HTTPConnection
from typing import Any
from unittest import mock

from serving import NAME, serving

from benchmarks.features.cases import Case, Setup, Timing
from benchmarks.features.requests import RESIDENT, Ask, Json
from foredraft import SamplingParams, StructuredOutputsParams
from foredraft.engine.request import Request

TOKENS = 16


def http_request(protocol: str, ask: Ask, fields: Json) -> tuple[str, Json]:
    """Return the path and the body. Every protocol takes the fields of `SamplingParams` beside its own."""
    tools, logprobs = ask.tools, fields.get("logprobs")
    wrapped = [{"type": "function", "function": tool} for tool in tools]
    body = {"model": NAME, "stream": True} | fields | ({"tool_choice": "required"} if tools else {})
    match protocol:
        case "completions":
            return "/v1/completions", body | {"prompt": "\n".join(each["content"] for each in ask.messages)}
        case "chat":
            body |= {} if logprobs is None else {"logprobs": True, "top_logprobs": logprobs}
            return "/v1/chat/completions", body | {"messages": ask.messages, "tools": wrapped}
        case "responses":
            body["max_output_tokens"] = body.pop("max_tokens")
            flat = [{"type": "function", **tool} for tool in tools]
            return "/v1/responses", body | {"input": ask.messages, "tools": flat}
        case "anthropic":
            named = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools]
            body |= {"stop_sequences": body.pop("stop", [])} | ({"tool_choice": {"type": "any"}} if tools else {})
            return "/v1/messages", body | {"messages": ask.messages, "tools": named}
    return "/api/chat", body | {"messages": ask.messages, "tools": wrapped}


class Resident:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._samples: list[Request] = []  # What the engine was last given, whichever interface it came through.

    def cases(self, asks: list[Ask]) -> Iterator[Case]:
        for ask in asks:
            for interface in (each for each in ask.interfaces if each in RESIDENT):
                yield Case(ask.feature, ask.size, interface, partial(self._measure, ask, interface))

    @cached_property
    def _runtime(self) -> Any:
        runtime = self._setup.llm._runtime
        submit = runtime.driver.submit

        def recorded(requests: list[Request]) -> None:
            self._samples = requests
            submit(requests)

        runtime.driver.submit = recorded
        return runtime

    @cached_property
    def _connection(self) -> HTTPConnection:
        self._setup.stack.enter_context(mock.patch("foredraft.server.log.log"))  # Its lines would bury the figures.
        url = self._setup.stack.enter_context(serving(self._setup.llm)).http.base_url
        return HTTPConnection(url.host, url.port)

    def _measure(self, ask: Ask, interface: str) -> tuple[Timing, Timing]:
        time_reply, runtime = self._setup.time_reply, self._runtime
        own = time_reply(partial(self._reply, ask, interface), TOKENS)
        sample = self._samples[0]

        def plain(tokens: int) -> int:
            prompt, params = sample.tokens[: -sample.generated], SamplingParams(**_greedy(tokens), ignore_eos=True)
            shared = {"scope": sample.scope, "reuses_prefix": sample.reuses_prefix}
            [request] = requests = runtime.make_requests(prompt, params, continues=False, **shared)
            runtime.driver.submit(requests)
            runtime.driver.step_until(lambda: request.done)
            return request.generated

        return own, time_reply(plain, sample.generated)

    def _reply(self, ask: Ask, interface: str, tokens: int) -> int:
        if tails := self._runtime.engine.scheduler.pool.tails:  # The baseline computes the prompt's last page too.
            tails.clear()
        fields = _greedy(tokens) | ask.fields()
        fields["ignore_eos"] = not (ask.tools or "structured_outputs" in fields)
        if interface == "python":
            if form := fields.get("structured_outputs"):
                fields["structured_outputs"] = StructuredOutputsParams(**form)
            list(self._setup.llm.stream(list(ask.messages), SamplingParams(**fields)))
        else:
            path, body = http_request(interface, ask, fields)
            self._connection.request("POST", path, json.dumps(body).encode())
            response = self._connection.getresponse()
            content = response.read()
            if response.status != 200:
                raise RuntimeError(f"{path} gave {response.status}: {content.decode()}")
            self._connection.close()  # The server would close it between two cases.
        return sum(sample.generated for sample in self._samples)


def _greedy(tokens: int) -> Json:
    return {"max_tokens": tokens, "temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0}
