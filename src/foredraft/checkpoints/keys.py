"""Accounts for every key of a config or of a GGUF header: it is used, known to be inert, or refused by name."""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from foredraft.checkpoints.fields import Json
from foredraft.errors import ForedraftError

ARITHMETIC = re.compile(
    r"attention|attn|rope|rotary|rotat|hadamard|alibi|position|window|norm|scal[ei]|multiplier|softcap|logit|clamp|clip"
    r"|expert|moe|rout(er|ed|ing)|bias|activation|glu|gat(e|ing)|sink|residual|embed|layer|head|loop|causal"
    r"|(\b|_)(act|qk|qkv|kv|mlp|ffn|swa|eps|mup)(\b|_)"
)
"""Finds the names that speak of a model's arithmetic, for files in which programs also leave notes of their own."""


@dataclass(frozen=True, kw_only=True)
class Keys:
    """What a reader knows about the keys of a file. A key belongs to the first of these groups that has it."""

    used: Collection[str] = ()
    fixed: Mapping[str, Collection[object]] = field(default_factory=dict)
    """Switches of variants that are not run, with the values that leave them off. A list may repeat those values."""
    inert: Collection[str] = ()
    """Keys that cannot change the result, or only repeat the shape of a tensor. These may have the wildcard *."""

    def __or__(self, other: "Keys") -> "Keys":
        return Keys(
            used={*self.used, *other.used}, fixed={**self.fixed, **other.fixed}, inert={*self.inert, *other.inert}
        )

    def check(self, fields: Json, *, prefix: str = "", suspect: re.Pattern[str] | None = None) -> None:
        """Refuse a fixed key with another value, and an unknown key unless it is null, false, zero or empty.

        With `suspect`, only the unknown keys in which that pattern is found are refused. Errors show the `prefix`.
        """
        for key, value in fields.items():
            if key in self.used or value is None:
                continue
            if key in self.fixed:
                if any(each not in self.fixed[key] for each in (value if isinstance(value, list) else [value])):
                    usual = " or ".join(map(repr, self.fixed[key]))
                    raise _refusal(prefix + key, value, f"in which it is {usual}" if usual else "without it")
            elif value and (not suspect or suspect.search(key)) and not self._is_inert(key):
                raise _refusal(prefix + key, value, "without it, or remove it if it is only a leftover")

    def _is_inert(self, key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self.inert)


def _refusal(key: str, value: object, remedy: str) -> ForedraftError:
    return ForedraftError(
        f"There is no support for the setting {key} = {reprlib.repr(value)}, which may change what the model computes; "
        f"use a model {remedy}."
    )
