"""Admits HTTP requests, and turns their bodies into requests for the engine."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from foredraft.params import SamplingParams
from foredraft.runtime.cards import with_capabilities
from foredraft.runtime.core import Runtime
from foredraft.server.errors import ApiError
from foredraft.server.json_body import Workers
from foredraft.server.listing import Listed
from foredraft.server.metrics import Metrics
from foredraft.server.prompts import Encoder, Prompts
from foredraft.server.protocols.bodies import ChatBody, CompletionBody
from foredraft.server.protocols.fields import Json
from foredraft.server.protocols.writer import Reply, Sample
from foredraft.server.runner import Runner
from foredraft.server.settings import ANY_NAME, TOOLS_PER_ALLOWANCE, ServerSettings

_Body = TypeVar("_Body", bound=ChatBody | CompletionBody)


class Service:
    """The state that the routes share: one model, its queue and its metrics. It implements `Listing`."""

    def __init__(self, runtime: Runtime, settings: ServerSettings, replica: str) -> None:
        self.settings = settings
        self.name = settings.names[0]
        self.runner = Runner(runtime.driver)
        self.metrics = Metrics(runtime.engine, lambda: not self.runner.trouble(), self.name, replica)
        self.encoder = Encoder(runtime, settings)
        self.workers = Workers()
        self.has_chat_template = bool(settings.chat_template) or runtime.tokenizer.has_chat_template
        smc = runtime.particle_drafter is not None
        self.facts = {"max_model_len": runtime.max_context, "method": runtime.method.name, "smc": smc}
        if settings.system:
            others = [each for each in runtime.tokenizer.opening if each["role"] != "system"]
            runtime.tokenizer.opening = [{"role": "system", "content": settings.system}, *others]
        self._runtime = runtime
        self._capacity = runtime.max_batch + settings.max_queue
        self._admitted = 0
        self._card: Json = {}
        self._compilers = ThreadPoolExecutor(2)  # No request waits here unless its grammar is new.

    def close(self) -> None:
        """Stop the engine. Open requests fail, and so do later ones."""
        self.runner.close()

    async def models(self) -> list[Listed]:
        names, planned = (name for name in self.settings.names if name != ANY_NAME), self._runtime.planned_bytes
        self._card = self._card or await asyncio.to_thread(with_capabilities, self._runtime.card)
        return [Listed(name, self._card, self.facts, planned) for name in names]

    async def find(self, asked: str) -> str:
        self.check_name(asked)
        return self.name

    def check_name(self, name: str) -> None:
        """Ollama's clients may add its default tag."""
        if name and {name, name.removesuffix(":latest"), ANY_NAME}.isdisjoint(self.settings.names):
            message = (
                f"There is no model {name!r:.200}; ask for {self.name!r}. To serve several, start the server with all "
                "of them, or with none for every model on disk."
            )
            raise ApiError(404, message, param="model", code="model_not_found")

    def with_defaults(self, body: _Body) -> _Body:
        given = body.model_fields_set | ({"max_tokens"} if body.n_predict is not None else set())
        defaults = {name: value for name, value in self.settings.sampling.items() if name not in given}
        return body.model_copy(update=defaults) if defaults else body  # type: ignore[return-value]

    @contextmanager
    def admit(self, body: ChatBody | CompletionBody, params: SamplingParams) -> Iterator[None]:
        """Make the cheap checks, and reserve room in the queue for the request's samples until the context exits."""
        settings = self.settings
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
            yield
        finally:
            self._admitted -= samples

    async def prepare(
        self, body: ChatBody | CompletionBody, params: SamplingParams, caller: bytes, body_bytes: int
    ) -> Reply:
        """Render the template, tokenize and compile the grammar. These take time, so they run on other threads."""
        scope = caller if self._reuses_text(body) else None
        prepared = await self.workers.run(body_bytes, self._encode, body, params, scope)
        if isinstance(prepared, Reply):
            return prepared
        return await asyncio.get_running_loop().run_in_executor(self._compilers, self._reply, prepared, scope)

    def _encode(self, body: ChatBody | CompletionBody, params: SamplingParams, scope: bytes | None) -> Reply | Prompts:
        """Return the reply's requests, or only its prompts if its grammar has yet to be compiled."""
        prompts, runtime = self.encoder.encode(body, params), self._runtime
        spec = runtime.grammar_spec(params, prompts.layout, prompts.layout.written if prompts.layout else "")
        return prompts if spec and not runtime.grammars.is_compiled(spec, scope) else self._reply(prompts, scope)

    def _reply(self, prompts: Prompts, scope: bytes | None) -> Reply:
        runtime, samples, group = self._runtime, list[Sample](), object()
        tools = len(prompts.layout.functions) if prompts.layout else 0
        seconds = self.settings.max_grammar_seconds * max(1, tools / TOOLS_PER_ALLOWANCE)
        for prompt, echo in zip(prompts.tokens, prompts.echoes, strict=True):
            requests = runtime.make_requests(
                prompt,
                prompts.params,
                continues=prompts.layout is None,
                layout=prompts.layout,
                scope=scope,
                group=group,
                grammar_seconds=seconds,
            )
            samples += (Sample(request=each, method=runtime.method_of(each), echo=echo) for each in requests)
        return Reply(
            model=self.name,
            tokenizer=runtime.tokenizer,
            samples=samples,
            prompt_tokens=sum(map(len, prompts.tokens)),
            layout=prompts.layout,
        )

    def _reuses_text(self, body: ChatBody | CompletionBody) -> bool:
        """The prefix cache and lookup's memory go together: a request that declines one that exists gets neither."""
        return body.cache_prompt and (body.lookup_memory or not self._runtime.method.lookup_memory)
