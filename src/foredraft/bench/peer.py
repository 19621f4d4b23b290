"""A contender that is a server with OpenAI's chat protocol, which the benchmark calls a peer."""

import json
import logging
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np

from foredraft.bench.contender import Attempt, RefusedError, Reply, Sampling, clock, play
from foredraft.bench.settings import PeerSpec
from foredraft.data.prompts import Message, Prompt
from foredraft.errors import ForedraftError

# A request may wait for the prefill of many others before its first token.
_REPLY_TIMEOUT = httpx.Timeout(1800, connect=10)
_MODELS_TIMEOUT = 10
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_REFUSALS = (400, 413, 422)

_NEUTRAL = {"top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# These are not in OpenAI's protocol, but servers that know them have defaults that are not neutral.
_NEUTRAL_EXTENSIONS = {"top_k": -1, "min_p": 0.0, "typical_p": 1.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}
_PROBE = Sampling(max_tokens=1, temperature=0, seed=0)


class Peer:
    """Times a server through streamed chat completions. Constructing it checks that the server answers."""

    def __init__(self, spec: PeerSpec) -> None:
        self.name = spec.name
        self._spec = spec
        self._key = _read_key(spec)
        self._extensions = True
        self._is_foredraft = False
        self._conversation = threading.local()  # Each is played on a thread of its own.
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
                self._ask(prompts[index].opening(), _PROBE)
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
        """Find out whether the server answers, and whether it takes fields beyond OpenAI's."""
        try:
            self._ask(Prompt(("Hello",)).opening(), _PROBE)
        except RefusedError:
            self._extensions = False
            self._ask(Prompt(("Hello",)).opening(), _PROBE)
            logging.getLogger("foredraft").warning(
                "%s takes only OpenAI's own fields, so its defaults for top_k and the like apply", self.name
            )

    def _ask(self, messages: list[Message], sampling: Sampling, later_turn: bool = False) -> Reply:
        if not later_turn:
            self._conversation.salt = secrets.token_hex(8)
        # A conversation may reuse its own turns, and nothing else. foredraft keeps nothing of a request that opts out.
        opted_out = {"cache_prompt": later_turn, "lookup_memory": False}
        reuse = {"cache_salt": self._conversation.salt} | ({} if self._is_foredraft else opted_out)
        body = {
            "model": self._model,
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            **vars(sampling),
            **_NEUTRAL,
            **(_NEUTRAL_EXTENSIONS | reuse if self._extensions else {}),
        }
        texts: list[str] = []
        times: list[float] = []
        totals: dict[str, Any] = {}
        sent = clock()
        with self._request("POST", "chat/completions", json=body) as response:
            for chunk in _events(response):
                if chunk.get("error"):
                    raise self._error(f"failed in mid-reply ({_explanation(chunk)}); see its log")
                totals |= {key: chunk[key] for key in ("usage", "timings") if chunk.get(key)}
                for choice in chunk.get("choices") or ():
                    totals |= {"speculation": choice["speculation"]} if "speculation" in choice else {}
                    delta = choice.get("delta") or {}
                    text = "".join(delta.get(key) or "" for key in ("reasoning_content", "content"))
                    if text or delta.get("reasoning") or choice.get("finish_reason"):
                        times.append(clock())
                        texts.append(text)
            if not times or "usage" not in totals:
                raise self._error("sent no stream with token counts; it must support include_usage")
            self._is_foredraft = "speculation" in totals
            return _reply(sent, times, "".join(texts), totals)

    @contextmanager
    def _request(self, verb: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Send a request. Any failure in sending it or in parsing the response becomes a one-line error."""
        url = f"{self._spec.url}/{path}"
        try:
            with self._client.stream(verb, url, **options) as response:
                if not response.is_success:
                    raise self._status_error(url, response)
                yield response
        except httpx.HTTPError as error:
            raise self._error(f"does not answer at {url} ({error}); check that it is up") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._error(f"does not speak OpenAI's protocol at {url}; check the URL") from None

    def _status_error(self, url: str, response: httpx.Response) -> ForedraftError:
        response.read()
        try:
            said = _explanation(response.json())
        except ValueError:
            said = response.reason_phrase
        if response.status_code in _REFUSALS:
            return self._error(f"refuses the request: {said}", RefusedError)
        needs_key = response.status_code in (401, 403)
        remedy = "name the variable that holds its key with ,key_env=VARIABLE" if needs_key else "check URL and model"
        return self._error(f"answers {response.status_code} at {url} ({said}); {remedy}")

    def _error(self, message: str, kind: type[ForedraftError] = ForedraftError) -> ForedraftError:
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
    """Yield the JSON of each server-sent event. `iter_lines` would also break at a U+2028 inside a string."""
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
    counts: dict[str, Any] = {}
    if ours := totals.get("speculation"):
        counts = {key: int(ours[key]) for key in ("steps", "drafted", "accepted")}
        counts |= {key: list(map(int, ours[key])) for key in ("drafted_by_position", "accepted_by_position")}
    elif timings is not None:  # llama.cpp sends these, and leaves out counts that are zero.
        accepted = int(timings.get("draft_n_accepted", 0))
        steps = max(tokens - 1 - accepted, min(1, tokens - 1))
        counts = {"steps": steps, "drafted": int(timings.get("draft_n", 0)), "accepted": accepted}
    counts |= {"prompt_tokens": int(usage["prompt_tokens"]), "cached_tokens": int(cached)}
    return Reply(sent=sent, arrivals=arrivals.tolist(), text=text, **counts)
