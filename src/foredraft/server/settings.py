"""The server's settings: the model's names, access control and the limits on requests."""

import ipaddress
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from foredraft.errors import ForedraftError
from foredraft.params import MAX_PARTICLES, MAX_SAMPLES, check_float, check_int
from foredraft.text.reply_formats import TOOL_FORMATS

ANY_NAME = "*"
MAX_NESTING = 64
MAX_PROMPT_LOGPROBS = 1 << 18
MAX_OPEN_BODIES = 32
"""The bodies of all open requests together may have this many times the bytes of the largest one."""
TOOLS_PER_ALLOWANCE = 256
"""A request with more tools than this gets more than `max_grammar_seconds`, in proportion."""
KEEP_ALIVE_SECONDS = 5.0
"""A stream that has been silent for this long is sent an empty event."""
STUCK_SECONDS = 60.0
"""The engine counts as stuck while requests have been open for this long without it finishing a pass."""
STALL_SECONDS = 60.0
"""How long a client may take to send its body, or to make room for the next part of its reply."""

_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(rf"(\d+(?:\.\d*)?)({'|'.join(_UNITS)})")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    names: Sequence[str]
    """The names by which requests may ask for the model. Replies carry the first. A server of several has none."""
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: Sequence[str] = ()
    chat_template: str | None = None
    chat_template_kwargs: dict[str, object] = field(default_factory=dict)
    system: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    """Fields of `SamplingParams`, for a request that leaves them out."""
    tool_format: str | None = None
    """A key of `TOOL_FORMATS`, or None to infer the format from the chat template."""
    parse_special: bool = False
    """True if text that spells a special token becomes that token in every message."""
    max_body_bytes: int = 4 << 20
    max_grammar_seconds: float = 0.5
    """The most processor time that compiling a request's schemas or grammar may take."""
    max_queue: int = 256
    """The most samples that may wait behind a full batch."""
    max_samples: int = 32
    """The most samples in one request, which has `n` for each of its prompts."""
    max_particles: int = 16
    drain_seconds: int = 120
    max_models: int = 3
    keep_alive: float = 300.0
    """For how many seconds one of several models stays loaded after its last request."""

    def __post_init__(self) -> None:
        check_int("--port", self.port, 0, 65535)
        check_int("--max-body-bytes", self.max_body_bytes, 1024)
        check_float("--max-grammar-seconds", self.max_grammar_seconds, 0.01, 3600)
        check_int("--max-queue", self.max_queue, 0)
        check_int("--max-samples", self.max_samples, 1, MAX_SAMPLES)
        check_int("--max-particles", self.max_particles, 1, MAX_PARTICLES)
        check_int("--drain-seconds", self.drain_seconds, 0)
        check_int("--max-models", self.max_models, 1)
        if not self.host.strip():
            raise ForedraftError("--host is empty; give an address, such as 0.0.0.0 for all of this machine's")
        if not all(self.names):
            raise ForedraftError("--served-model-name is empty; give a name")
        if (key := self.api_key) is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
            raise ForedraftError("--api-key must be printable ASCII with no spaces, and not empty; choose another")
        if self.tool_format not in (None, *TOOL_FORMATS):
            raise ForedraftError(
                f"there is no --tool-format {self.tool_format!r}; use one of {', '.join(TOOL_FORMATS)}"
            )

    @property
    def max_values(self) -> int:
        """The most JSON values in a body. The time to parse it depends on these more than on its bytes."""
        return max(1 << 19, self.max_body_bytes // 8)

    @property
    def max_containers(self) -> int:
        """The most of those values that may be objects or lists."""
        return self.max_values // 16

    def url(self, port: int) -> str:
        return f"http://[{self.host}]:{port}" if ":" in self.host else f"http://{self.host}:{port}"


def parse_keep_alive(value: object) -> float | None:
    """Seconds from a number of them, or from a duration such as "1h30m". As in Ollama, a negative one never ends."""
    if value is None:
        return None
    text, seconds = str(value).strip()[:100], math.nan
    with suppress(ValueError):
        seconds = float(text)
    if re.fullmatch(f"[-+]?({_DURATION.pattern})+", text):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in _DURATION.findall(text)) * (-1) ** (text[0] == "-")
    if math.isnan(seconds):
        raise ForedraftError('keep_alive is no duration; give seconds, a time such as "10m", or -1 for ever.')
    return math.inf if seconds < 0 else seconds


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return f".{host}".endswith(".localhost")
