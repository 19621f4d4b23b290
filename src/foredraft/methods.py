"""The table of methods. Each is a preset of the engine's choices, and nothing else branches on a method's name."""

from dataclasses import dataclass, replace
from typing import Literal

from foredraft.errors import ForedraftError
from foredraft.params import check_int

MAX_DRAFT_TOKENS = 64
MAX_TREE_ROWS = 256
_ADAPTIVE_DEPTH = 16
_ADAPTIVE_ROWS = 24


@dataclass(frozen=True, kw_only=True)
class TreeSettings:
    """The `tree` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """The most guesses that the target verifies for one request in a step."""
    width: int = 3
    """How many guesses the small model offers after each node."""

    def __post_init__(self) -> None:
        if self.rows is not None:
            check_int("rows", self.rows, 1, MAX_TREE_ROWS)
        check_int("width", self.width, 1, 16)


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    small_model: Literal["never", "if known", "always"] = "never"
    lookup: bool = False
    width: int = 1
    max_depth: int = _ADAPTIVE_DEPTH
    max_rows: int = _ADAPTIVE_ROWS
    adaptive: bool = True
    """Whether measured costs decide how much is drafted, within the limits above."""
    rejection: bool = False
    overlap: Literal["never", "if faster", "always"] = "never"

    def takes(self, argument: str) -> bool:
        """Whether this argument of `LLM` means anything to the method."""
        if argument in ("draft", "draft_device", "draft_threads"):
            return self.small_model != "never"
        return {
            "overlap": self.max_depth > 0,
            "draft_tokens": self.max_depth > 0,
            "acceptance": self.small_model != "never" and self.width == 1 and not self.lookup,
        }.get(argument, True)


METHODS = {
    method.name: method
    for method in (
        Method(name="plain", max_depth=0, max_rows=0, adaptive=False),
        Method(name="lookup", lookup=True),
        Method(name="chain", small_model="always"),
        Method(name="tree", small_model="if known", lookup=True, width=TreeSettings.width),
        Method(name="minedraft", small_model="always", overlap="always"),
        Method(name="auto", small_model="if known", lookup=True, width=TreeSettings.width, overlap="if faster"),
    )
}


def choose_method(
    choice: object, *, draft_tokens: int | None, acceptance: str, overlap: bool, **placement: object
) -> Method:
    """Apply `LLM`'s arguments to a preset, and refuse those that do not go together.

    `placement` holds the arguments that say which draft model runs where.
    """
    settings = choice if isinstance(choice, TreeSettings) else None
    if settings:
        method = replace(METHODS["tree"], width=settings.width)
    elif isinstance(choice, str) and choice in METHODS:
        method = METHODS[choice]
    else:
        raise ForedraftError(f"There is no method {choice!r}; use one of {', '.join(METHODS)}.")

    for argument, value in placement.items():
        if value is not None and not method.takes(argument):
            raise ForedraftError(
                f"The {method.name} method uses no draft model; drop {argument}, or use chain, tree or auto."
            )
    if not isinstance(overlap, bool):
        raise ForedraftError(f"overlap must be True or False, not {overlap!r}.")
    if overlap:
        if not method.takes("overlap"):
            raise ForedraftError(
                f"The {method.name} method has no drafting to overlap; drop overlap, or use minedraft."
            )
        method = replace(method, overlap="always")
    if acceptance not in ("match", "rejection"):
        raise ForedraftError(f"There is no acceptance rule {acceptance!r}; use match or rejection.")
    if acceptance == "rejection":
        if not method.takes("acceptance"):
            raise ForedraftError(f"Rejection sampling needs a sampled chain, not {method.name}; use the chain method.")
        method = replace(method, rejection=True)
    if draft_tokens is not None:
        depth = check_int("draft_tokens", draft_tokens, 1, MAX_DRAFT_TOKENS)
        if not method.takes("draft_tokens"):
            raise ForedraftError(f"The {method.name} method drafts nothing; drop draft_tokens, or use another method.")
        method = replace(method, max_depth=depth, max_rows=depth * min(method.width, 2), adaptive=False)
    return replace(method, max_rows=settings.rows) if settings and settings.rows else method
