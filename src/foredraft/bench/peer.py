"""A contender behind an OpenAI-compatible URL."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np

from foredraft.bench.contender import Attempt, RefusedError, Reply, Sampling, clock, play
from foredraft.bench.settings import PeerSpec
from foredraft.data.prompts import Message, Prompt
from foredraft.errors import ForedraftError

# A request may wait for many others' prompts before its first token; a list of models should come at once.
_REPLY_TIMEOUT = httpx.Timeout(1800, connect=10)
_MODELS_TIMEOUT = 10
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_REFUSALS = (400, 413, 422)

_NEUTRAL = {"top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# Not in OpenAI's protocol, but servers that know them have defaults that are not neutral.
_NEUTRAL_EXTENSIONS = {"top_k": -1, "min_p": 0.0, "typical_p": 1.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}


class Peer:
    def __init__(self, spec: PeerSpec) -> None:
        self.name = spec.name
        self._spec = spec
        self._key = _read_key(spec)
        self._extensions = True
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            # Without kept connections, none can go stale while the other contenders run.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=_REPLY_TIMEOUT,
            trust_env=httpx.URL(spec.url).host not in _LOOPBACK,
        )
        self._model = spec.model or self._only_model()
        self._greet()
        fields = "extended" if self._extensions else "standard"
        self.description: dict[str, object] = {"url": spec.url, "model": self._model, "fields": fields}

    def close(self) -> None:
        self._client.close()

    def refusals(self, prompts: Sequence[Prompt], max_tokens: int) -> dict[int, str]:
        """Only the server knows its limit, so this sends the longest prompts until one is taken."""
        refused = {}
        for index in sorted(range(len(prompts)), key=lambda index: -len(str(prompts[index].opening()))):
            try:
                self._ask(prompts[index].opening(), Sampling(max_tokens=1, temperature=0, seed=0), False)
                break
            except RefusedError as error:
                refused[index] = str(error)
        return refused

    def attempt(self, prompts: Sequence[Prompt], delays: Sequence[float], sampling: Sampling) -> Attempt:
        return Attempt(play(self._ask, prompts, delays, sampling))

    def _only_model(self) -> str:
        with self._request("GET", "models", timeout=_MODELS_TIMEOUT) as response:
            models = [str(model["id"]) for model in json.loads(response.read())["data"]]
        if len(models) != 1:
            raise ForedraftError(f"{self.name} serves the models {models[:5]}; choose one with ,model=NAME")
        return models[0]

    def _greet(self) -> None:
        """Finds out whether the server answers, and whether it takes fields beyond OpenAI's."""
        greeting = Prompt(("Hello",)).opening(), Sampling(max_tokens=1, temperature=0, seed=0), False
        try:
            self._ask(*greeting)
        except RefusedError:
            self._extensions = False
            self._ask(*greeting)
            logging.getLogger("foredraft").warning(
                "%s takes only OpenAI's own fields, so its defaults for top_k and the like apply", self.name
            )

    def _ask(self, messages: list[Message], sampling: Sampling, continues: bool) -> Reply:
        body = {
            "model": self._model,
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            **vars(sampling),
            **_NEUTRAL,
            **({**_NEUTRAL_EXTENSIONS, "cache_prompt": continues} if self._extensions else {}),
        }
        texts: list[str] = []
        times: list[float] = []
        totals: dict[str, Any] = {}
        sent = clock()
        with self._request("POST", "chat/completions", json=body) as response:
            for chunk in _events(response):
                if chunk.get("error"):
                    raise self._error(ForedraftError, f"failed in mid-reply ({_explanation(chunk)}); see its log")
                totals |= {key: chunk[key] for key in ("usage", "timings") if chunk.get(key)}
                for choice in chunk.get("choices") or ():
                    totals |= {"speculation": choice["speculation"]} if "speculation" in choice else {}
                    delta = choice.get("delta") or {}
                    text = "".join(delta.get(key) or "" for key in ("reasoning_content", "content"))
                    if text or delta.get("reasoning") or choice.get("finish_reason"):
                        times.append(clock())
                        texts.append(text)
            if not times or "usage" not in totals:
                raise self._error(ForedraftError, "sent no stream with token counts; it must support include_usage")
            return _reply(sent, times, "".join(texts), totals)

    @contextmanager
    def _request(self, verb: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Turns whatever goes wrong, in sending or in making sense of the answer, into one line."""
        url = f"{self._spec.url}/{path}"
        try:
            with self._client.stream(verb, url, **options) as response:
                if not response.is_success:
                    raise self._status_error(url, response)
                yield response
        except httpx.HTTPError as error:
            raise self._error(ForedraftError, f"does not answer at {url} ({error}); check that it is up") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._error(ForedraftError, f"does not speak OpenAI's protocol at {url}; check the URL") from None

    def _status_error(self, url: str, response: httpx.Response) -> ForedraftError:
        response.read()
        try:
            said = _explanation(response.json())
        except ValueError:
            said = response.reason_phrase
        if response.status_code in _REFUSALS:
            return self._error(RefusedError, f"refuses the request: {said}")
        needs_key = response.status_code in (401, 403)
        remedy = "name the variable that holds its key with ,key_env=VARIABLE" if needs_key else "check URL and model"
        return self._error(ForedraftError, f"answers {response.status_code} at {url} ({said}); {remedy}")

    def _error(self, kind: type[ForedraftError], message: str) -> ForedraftError:
        message = message.replace(self._key, "***") if self._key else message  # Some servers echo a key.
        return kind(f"{self.name} {' '.join(message.split())[:500]}")


def _read_key(spec: PeerSpec) -> str:
    if spec.key_env is None:
        return ""
    key = os.environ.get(spec.key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ForedraftError(f"{spec.name}: key_env must name an environment variable that holds the key; export it")
    return key


def _events(response: httpx.Response) -> Iterator[Any]:
    """The JSON of each server-sent event. `iter_lines` would also break at a U+2028 inside a string."""
    pending = b""
    for data in response.iter_bytes():
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() not in (b"", b"[DONE]"):
                yield json.loads(line[5:].decode(errors="replace"))


def _explanation(body: object) -> str:
    match body:
        case {"error": {"message": said}} | {"error": said} | {"message": said} | {"detail": said}:
            return str(said)
    return str(body)


def _reply(sent: float, times: list[float], text: str, totals: dict[str, Any]) -> Reply:
    usage, timings = totals["usage"], totals.get("timings")
    tokens = max(1, int(usage["completion_tokens"]))
    # Chunks do not say how many tokens they hold, so the total is spread evenly over them.
    arrivals = np.interp(np.linspace(0, len(times) - 1, tokens), range(len(times)), times)
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or (timings or {}).get("cache_n") or 0
    drafts: dict[str, Any] = {}
    if ours := totals.get("speculation"):
        drafts = {key: int(ours[key]) for key in ("steps", "drafted", "accepted")}
        drafts |= {key: list(map(int, ours[key])) for key in ("drafted_by_position", "accepted_by_position")}
    elif timings is not None:  # llama.cpp, which leaves out counts that are zero
        accepted = int(timings.get("draft_n_accepted", 0))
        steps = max(tokens - 1 - accepted, min(1, tokens - 1))
        drafts = {"steps": steps, "drafted": int(timings.get("draft_n", 0)), "accepted": accepted}
    return Reply(
        sent=sent,
        arrivals=arrivals.tolist(),
        text=text,
        prompt_tokens=int(usage["prompt_tokens"]),
        cached_tokens=int(cached),
        **drafts,
    )
