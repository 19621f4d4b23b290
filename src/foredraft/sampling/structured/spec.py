"""What a grammar is compiled from. It is plain data, so it can be a key of the cache and go to another process."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.errors import ForedraftError
from foredraft.text.call_syntax import Syntax

ANSWER = "answer"
"""In a frame, the grammar with this name is the request's structured output."""
ANYTHING = "/(?s:.*)/"


@dataclass(frozen=True, kw_only=True)
class GrammarSpec:
    structure: Mapping[str, Any] | None = None
    """The fields of the request's `StructuredOutputsParams`."""
    frame: str | None = None
    """A Lark grammar for a whole chat reply, which refers to `ANSWER` and to the `arguments_rule` of each function."""
    functions: Sequence[Mapping[str, Any]] = ()
    """The fields of each `Function` that the frame can call."""
    syntax: Syntax = "json"
    """How their arguments are written."""
    quote_token: int | None = None
    """The special token that quotes a string in that syntax, if there is one."""
    markers: Sequence[str] = ()
    """The reply's text shows the special tokens of these, so they may stand wherever their text may."""
    any_spacing: bool = False
    """True if JSON may have any white space, as text that the caller has written may."""

    def to_json(self) -> str:
        return json.dumps(vars(self))

    def parser_limits(self) -> dict[str, Any]:
        """llguidance's own limits, with room for trying the names of all the functions at once."""
        count = len(self.functions)
        return {"max_items_in_row": 2000 + 4 * count, "step_max_items": 50_000 + 400 * count, "verbose_errors": False}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What the `vetting` program is given."""

    spec: str
    """A `GrammarSpec` as JSON."""
    seconds: float
    """The most processor time that compiling may take."""
    special_tokens: Sequence[str]
    vocab_size: int


def arguments_rule(index: int) -> str:
    return f"arguments_{index}"


def lark_regex(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/"


def containing(text: str) -> str:
    """The body of a terminal that matches whatever has this text in it."""
    return f"({ANYTHING} {json.dumps(text)} {ANYTHING})"


def starting(pattern: str) -> str:
    """The body of a terminal that matches whatever starts with this pattern."""
    return f"({lark_regex(pattern)} {ANYTHING})"


def unusable(reason: str, subject: str = "the structured output") -> ForedraftError:
    """Word one of llguidance's errors for a user. The numbered lines that it quotes may be ours, so they are cut."""
    reason = re.split(r"\n\s*\d+ \|", reason)[0]
    return ForedraftError(f"{subject} cannot be followed ({' '.join(reason.split()):.300}); correct or simplify it")
