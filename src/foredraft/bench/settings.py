"""The settings of a benchmark, and the syntax of `--method` and `--peer`."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, cast, get_args
from urllib.parse import urlsplit

from foredraft.data.prompts import Prompt
from foredraft.errors import ForedraftError
from foredraft.methods import SETTING_NAMES, find_method, with_settings
from foredraft.params import SamplingParams, SMCParams, check_int
from foredraft.runtime.config import RuntimeConfig

_MAX_CONCURRENCY = 1024
MIN_RATE, MAX_RATE = 0.001, 1e6
MAX_SEED = 2**30  # Requests count up from the seed, and some servers keep theirs in 32 bits.

NEUTRAL_SAMPLING: dict[str, Any] = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
"""These replace a model's own defaults, so that every contender samples alike."""

# An argument of `LLM` is parsed as the first type in its annotation. A benchmark's requests never use lookup's memory.
_METHOD_OPTIONS: dict[str, type] = {
    **{
        field.name: cast(type, (*get_args(field.type), field.type)[0])
        for field in fields(RuntimeConfig)
        if field.name not in ("method", "lookup_memory")
    },
    **dict.fromkeys(("name", "second", "mode"), str),
    **dict.fromkeys(("rows", "width", "branches", "particles", "max_lag"), int),
    **dict.fromkeys(("threshold", "power", "guard"), float),
}
_SMC_OPTIONS = ("particles", "threshold", "power", "max_lag", "guard")
_FLAGS = {"true": True, "on": True, "false": False, "off": False}


@dataclass(frozen=True)
class MethodSpec:
    """A method to load on this machine: a built-in name, or a drafter given as "module:Class" or "file.py:Class"."""

    name: str
    method: str
    options: dict[str, Any]
    """Arguments of `LLM`, and those of the method's settings object or of `SMCParams`."""

    def llm_arguments(self) -> dict[str, Any]:
        options = {key: value for key, value in self.options.items() if key not in self._smc_options()}
        method = with_settings(self.method, **{key: options.pop(key, None) for key in SETTING_NAMES})
        return {"method": method, **options}

    def smc(self) -> SMCParams | None:
        return SMCParams(**given) if (given := self._smc_options()) else None

    def _smc_options(self) -> dict[str, Any]:
        keys = (*_SMC_OPTIONS, "draft_tokens") if find_method(self.method).particles else ()
        return {key: value for key, value in self.options.items() if key in keys}


@dataclass(frozen=True)
class PeerSpec:
    """The address of an OpenAI-compatible server."""

    name: str
    url: str
    """The part of the URL before /chat/completions."""
    model: str | None = None
    key_env: str | None = None
    """The name of the environment variable that holds the API key."""


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """Everything that decides what is measured. A run resumes only under equal settings."""

    methods: Sequence[MethodSpec] = ()
    peers: Sequence[PeerSpec] = ()
    prompts: Sequence[Prompt]
    concurrencies: Sequence[int] = (1,)
    rate: float | None = None
    """The mean number of conversations that arrive in a second. With None, those of a case start together."""
    repeats: int = 1
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    timeline: bool = False

    def __post_init__(self) -> None:
        if not self.names:
            raise ForedraftError("there is nothing to measure; give --model, --peer or both")
        check_names(self.names)
        if self.rate is not None and not MIN_RATE <= self.rate <= MAX_RATE:
            raise ForedraftError(f"--rate must be from {MIN_RATE} to {MAX_RATE:.0f} a second, not {self.rate}")
        if self.rate and max(self.concurrencies) == 1:
            raise ForedraftError("--rate spaces out the conversations of a case, which has one; raise --concurrency")
        if self.timeline and not self.methods:
            raise ForedraftError("--timeline cannot see inside a peer; give --model too, or leave it out")
        check_int("--repeats", self.repeats, 1)
        check_int("--seed", self.seed, 0, MAX_SEED)
        SamplingParams(max_tokens=self.max_tokens, temperature=self.temperature)  # Constructing them checks the values.

    @property
    def names(self) -> list[str]:
        return [method.name for method in self.methods] + [peer.name for peer in self.peers]


def check_names(names: Sequence[str], baseline: str | None = None) -> str:
    """Refuse two contenders of one name, and return the name of the baseline, which by default is the first."""
    name, uses = Counter(names).most_common(1)[0]
    if uses > 1:
        raise ForedraftError(f"two contenders are called {name!r}; give one of them another name")
    if baseline and baseline not in names:
        raise ForedraftError(f"--baseline {baseline!r} is not a contender; choose from {names}")
    return baseline or names[0]


def parse_method(text: str, shared: Mapping[str, object]) -> MethodSpec:
    """Parse "chain,draft=X,draft_tokens=3". The command's options in `shared` are defaults, where they apply."""
    choice, *pairs = (part.strip() for part in text.split(","))
    method = find_method(choice)
    given = _parse_pairs(f"--method {choice}", pairs, _METHOD_OPTIONS)
    own = {key: _parse_option(key, value) for key, value in given.items()}
    if own.get("overlap") is False and method.overlap != "never":
        raise ForedraftError(f"overlap cannot be switched off in {choice}; use chain or tree for that")
    if (strays := (own.keys() & _SMC_OPTIONS) - set(SETTING_NAMES)) and not method.particles:
        raise ForedraftError(f"{min(strays)} is among the settings of smc, not of {choice}; drop it")
    name = own.pop("name", text.strip())
    usable = {key: value for key, value in shared.items() if key in _METHOD_OPTIONS and method.takes(key)}
    # An option that was not given is left out. That is None, or False for --overlap, which can only be turned on.
    usable = {key: value for key, value in usable.items() if value is not None}
    usable = {key: value for key, value in usable.items() if value is not False or key != "overlap"}
    if "model" not in usable | own:
        raise ForedraftError(f"--method {choice} needs a model; give --model")
    spec = MethodSpec(name, choice, usable | own)
    spec.llm_arguments()  # Constructing them checks the values.
    return spec


def parse_peer(text: str) -> PeerSpec:
    """Parse "[NAME=]URL[,model=MODEL][,key_env=VARIABLE]". No message repeats the URL, in case it holds a secret."""
    address, *pairs = (part.strip() for part in text.split(","))
    parts = re.fullmatch(r"(?:([^=/]+)=)?(https?://\S+)", address)
    try:
        url = urlsplit(parts[2] if parts else "")
        usable = url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not parts or not usable:
        raise ForedraftError("--peer needs a name and a URL, as in llama=http://127.0.0.1:8080")
    if "@" in url.netloc or url.query:
        raise ForedraftError("a peer's URL is saved, so it may hold no password or query; add ,key_env=VARIABLE")
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    options = _parse_pairs("--peer", pairs, ("model", "key_env"))
    return PeerSpec(parts[1] or url.netloc, f"{url.scheme}://{url.netloc}{path}", **options)


def parse_concurrencies(text: str | None, default: int) -> list[int]:
    """Parse "1,16". The values are sorted because a process's peak memory can only rise."""
    if text is None:
        return [min(default, _MAX_CONCURRENCY)]
    return sorted({_parse_int("--concurrency", part, _MAX_CONCURRENCY) for part in text.split(",")})


def _parse_pairs(owner: str, pairs: Sequence[str], keys: Collection[str]) -> dict[str, str]:
    options = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        key = key.strip().replace("-", "_")
        if key not in keys:
            raise ForedraftError(f"{owner} has no setting {key!r}; it takes KEY=VALUE for {', '.join(keys)}")
        if key in options or not value.strip():
            raise ForedraftError(f"{owner} needs exactly one value for {key}; write {key}=VALUE once")
        options[key] = value.strip()
    return options


def _parse_option(key: str, text: str) -> Any:
    kind = _METHOD_OPTIONS[key]
    if kind is int:
        return _parse_int(key, text, low=0 if key in ("branches", "max_lag") else 1)
    try:
        return _FLAGS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        expected = "true or false" if kind is bool else "a finite number"
        raise ForedraftError(f"{key} must be {expected}, not {text!r}") from None


def _parse_int(name: str, text: str, high: int | None = None, low: int = 1) -> int:
    return check_int(name, int(text) if re.fullmatch(r"\s*\d{1,18}\s*", text) else text, low, high)
