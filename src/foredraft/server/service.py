"""Admits HTTP requests, and turns their bodies into requests for the engine."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from foredraft.engine.request import Request
from foredraft.params import SamplingParams
from foredraft.runtime.core import Runtime
from foredraft.sampling.reply_grammar import reply_grammar
from foredraft.server.chat import conversation, reply_layout
from foredraft.server.choices import ChatChoice, Choice, Json, TextChoice
from foredraft.server.errors import ApiError
from foredraft.server.metrics import Metrics
from foredraft.server.protocol import ChatBody, CompletionBody
from foredraft.server.runner import Runner
from foredraft.server.settings import ANY_NAME, ServerSettings


@dataclass(frozen=True)
class Prepared:
    """The engine's requests for one HTTP request, ready to be submitted."""

    requests: list[Request]
    choices: list[Choice]
    """The formatter of each request's output."""
    prompt_tokens: int


class Service:
    """The state that the routes share: one model, its queue and its metrics."""

    def __init__(self, runtime: Runtime, settings: ServerSettings, replica: str) -> None:
        self.settings = settings
        self.name = settings.names[0]
        self.runner = Runner(runtime.driver)
        self.metrics = Metrics(runtime.engine, lambda: not self.runner.failure, self.name, replica)
        self._runtime = runtime
        self._chat_format = runtime.tokenizer.chat_format(settings.chat_template, settings.tool_format)
        self._capacity = runtime.engine.scheduler.max_batch + settings.max_queue
        self._admitted = 0
        self._started = int(time.time())
        # The pools are separate so that no ordinary request waits for another's grammar to compile.
        self._encoders, self._compilers = ThreadPoolExecutor(2), ThreadPoolExecutor(2)

    def close(self) -> None:
        """Stop the engine. Open requests fail, and so do later ones."""
        self.runner.close()

    def models(self) -> list[Json]:
        facts = {
            "object": "model",
            "created": self._started,
            "owned_by": "foredraft",
            "max_model_len": self._runtime.max_context,
            "method": self._runtime.method.name,
            "smc": self._runtime.particle_drafter is not None,
        }
        return [{"id": name} | facts for name in self.settings.names if name != ANY_NAME]

    def check_name(self, name: str) -> None:
        if name and name not in self.settings.names and ANY_NAME not in self.settings.names:
            message = f"There is no model {name!r:.200}; ask for {self.name!r}, or add it with --served-model-name."
            raise ApiError(404, message, param="model", code="model_not_found")

    @contextmanager
    def admit(self, body: ChatBody | CompletionBody) -> Iterator[SamplingParams]:
        """Make the cheap checks, and reserve room in the queue for the request's samples until the context exits."""
        self.check_name(body.model)
        params, settings = body.params(), self.settings
        samples = params.n * (len(body.prompts()) if isinstance(body, CompletionBody) else 1)
        if samples > (most := min(settings.max_samples, self._capacity)):
            raise ApiError(400, f"A request may have {most} samples (--max-samples), not {samples}.", param="n")
        if (
            (smc := self._runtime.method.smc(params.smc))
            and params.speculate
            and smc.particles > settings.max_particles
        ):
            raise ApiError(
                400, f"A request may have {settings.max_particles} particles (--max-particles).", param="smc"
            )
        if self._admitted + samples > self._capacity:
            message = "The queue is full (--max-queue); try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._admitted += samples
        try:
            yield params
        finally:
            self._admitted -= samples

    async def prepare(self, body: ChatBody | CompletionBody, params: SamplingParams) -> Prepared:
        """Render the template, tokenize and compile the grammar. These take time, so they run on other threads."""
        loop = asyncio.get_running_loop()
        pool = self._compilers if params.structured_outputs or getattr(body, "tools", None) else self._encoders
        if isinstance(body, ChatBody):
            return await loop.run_in_executor(pool, self._chat, body, params)
        return await loop.run_in_executor(pool, self._completion, body, params)

    def _chat(self, body: ChatBody, params: SamplingParams) -> Prepared:
        runtime, settings, structured = self._runtime, self.settings, params.structured_outputs is not None
        messages, variables = conversation(body, self._chat_format)
        prompt = runtime.encode(messages, settings.chat_template, settings.chat_template_kwargs | variables)
        thinking = self._chat_format.thinking(runtime.tokenizer.decode(prompt[-16:]))
        layout = reply_layout(body, self._chat_format, thinking, structured=structured)
        requests = runtime.make_requests(
            prompt,
            params,
            continues=False,
            frame=reply_grammar(layout, structured=structured, special_token=runtime.grammars.special_token),
            spelled=[token for token in map(runtime.tokenizer.token_id, layout.markers()) if token is not None],
            reuses_prefix=self._reuses_text(body),
        )
        choices: list[Choice] = [
            ChatChoice(index, runtime.tokenizer, layout=layout, **self._choice_options(body, request))
            for index, request in enumerate(requests)
        ]
        return Prepared(requests, choices, len(prompt))

    def _completion(self, body: CompletionBody, params: SamplingParams) -> Prepared:
        runtime, requests, choices, prompt_tokens = self._runtime, list[Request](), list[Choice](), 0
        for given in body.prompts():
            prompt = runtime.encode(given)
            prompt_tokens += len(prompt)
            echo = "" if not body.echo else given if isinstance(given, str) else runtime.tokenizer.decode(prompt)
            for request in runtime.make_requests(prompt, params, continues=True, reuses_prefix=self._reuses_text(body)):
                choices.append(
                    TextChoice(len(requests), runtime.tokenizer, echo=echo, **self._choice_options(body, request))
                )
                requests.append(request)
        return Prepared(requests, choices, prompt_tokens)

    def _reuses_text(self, body: ChatBody | CompletionBody) -> bool:
        """The prefix cache and lookup's memory go together: a request that declines one that exists gets neither."""
        return body.cache_prompt and (body.lookup_memory or not self._runtime.method.lookup_memory)

    def _choice_options(self, body: ChatBody | CompletionBody, request: Request) -> dict[str, Any]:
        return {"method": self._runtime.method_of(request), "with_ids": body.return_token_ids}
