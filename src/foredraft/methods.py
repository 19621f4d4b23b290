"""The table of methods. Each is a preset of the engine's choices, and nothing else branches on a method's name."""

import os
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from foredraft.errors import ForedraftError
from foredraft.params import MAX_DRAFT_TOKENS, SMCParams, check_float, check_int

if TYPE_CHECKING:
    from foredraft.drafters.base import Drafter

MAX_TREE_ROWS = 256
_ADAPTIVE_DEPTH = 16
_ADAPTIVE_ROWS = 24
_BLOCK_WIDTH = 4
_PAPERS_BRANCHES = 4
_SMC_DRAFT_TOKENS = 2

Mode = Literal["auto", "parallel", "sequential"]


@dataclass(frozen=True, kw_only=True)
class TreeSettings:
    """The `tree` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """The most guesses that the target verifies for one request in a step."""
    width: int = 3
    """How many guesses the small model offers after each node."""

    def __post_init__(self) -> None:
        _check_tree(self.rows, check_int("width", self.width, 1))


@dataclass(frozen=True, kw_only=True)
class DFlashSettings:
    """The `dflash` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """The most guesses that the target verifies for one request in a step."""
    width: int | None = None
    """How many guesses each slot of a block offers. None is 4, or with `draft_tokens` the paper's 1."""

    def __post_init__(self) -> None:
        _check_tree(self.rows, self.width)


@dataclass(frozen=True, kw_only=True)
class D2SDSettings:
    """The `d2sd` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """As in `DFlashSettings`, and so is `width`."""
    width: int | None = None
    branches: int | None = None
    """The paper's K. None lets the engine choose from 0 to 4, or with `draft_tokens` is 4."""
    second: str | os.PathLike[str] | None = None
    """The second drafter, as a hub name or a folder. None is the one that was trained with the first."""

    def __post_init__(self) -> None:
        _check_tree(self.rows, self.width)
        if self.branches is not None:
            check_int("branches", self.branches, 0, 16)


@dataclass(frozen=True, kw_only=True)
class FlexDraftSettings:
    """The `flexdraft` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """As in `DFlashSettings`, and so is `width`."""
    width: int | None = None
    mode: Mode = "auto"
    """parallel drafts inside the target's pass, and sequential after it. auto takes the faster, step by step."""
    threshold: float = 0.0
    """A guess whose chance of being kept is below this is not verified, even where the engine has a row for it."""

    def __post_init__(self) -> None:
        _check_tree(self.rows, self.width)
        if self.mode not in get_args(Mode):
            raise ForedraftError(f"There is no mode {self.mode!r}; use {', '.join(get_args(Mode))}.")
        check_float("threshold", self.threshold, 0, 1)


MethodSettings = TreeSettings | DFlashSettings | D2SDSettings | FlexDraftSettings
MethodChoice: TypeAlias = "str | MethodSettings | type[Drafter] | Drafter"
_SETTINGS: dict[str, type[MethodSettings]] = {
    "tree": TreeSettings,
    "dflash": DFlashSettings,
    "d2sd": D2SDSettings,
    "flexdraft": FlexDraftSettings,
}
SETTING_NAMES = tuple(dict.fromkeys(field.name for kind in _SETTINGS.values() for field in fields(kind)))


def _check_tree(rows: int | None, width: int | None) -> None:
    if rows is not None:
        check_int("rows", rows, 1, MAX_TREE_ROWS)
    if width is not None:
        check_int("width", width, 1, 16)


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    drafter: "str | type[Drafter] | Drafter | None" = None
    """A `Drafter`'s class, as "module:Class", so that the table needs no PyTorch. None goes by the draft model."""
    small_model: bool = False
    block_model: bool = False
    tuned_layers: bool = False
    """The kinds of draft model that it can use. With `lookup` it can also do without."""
    lookup: bool = False
    """Whether lookup's guesses are merged with the draft model's."""
    width: int = 1
    max_depth: int = _ADAPTIVE_DEPTH
    max_rows: int = _ADAPTIVE_ROWS
    open_rows: bool = True
    """Whether `max_rows` is only the default, which hardware with cheap rows may raise."""
    adaptive: bool = True
    """Whether measured costs decide how much is drafted, within the limits above."""
    rejection: bool = False
    particles: bool = False
    """Whether a sampled request gets SMC-SD without asking. The other fields are then for the greedy ones."""
    overlap: Literal["never", "if faster", "always"] = "never"
    branches: int = 0
    """The most tails of a block that a second drafter rewrites."""
    always_branch: bool = False
    second: str | os.PathLike[str] | None = None
    mode: Mode = "auto"
    threshold: float = 0.0

    def takes(self, argument: str) -> bool:
        """Whether this argument of `LLM` means anything to the method."""
        apart = self.small_model or self.block_model  # a model that can run away from the target
        return {
            "draft": apart or self.tuned_layers,
            "draft_device": apart,
            "draft_threads": apart,
            "overlap": apart or bool(self.drafter),
            "draft_tokens": self.max_depth > 0,
            "acceptance": self.small_model and self.width == 1 and not (self.lookup or self.particles or self.drafter),
        }.get(argument, True)

    def smc(self, asked: SMCParams | None) -> SMCParams | None:
        """What a sampled request gets, with its number of drafts filled in."""
        smc = asked or (SMCParams() if self.particles else None)
        if smc is None or smc.draft_tokens:
            return smc
        return replace(smc, draft_tokens=self.max_depth if self.max_depth and not self.adaptive else _SMC_DRAFT_TOKENS)


_TREE = Method(
    name="tree", small_model=True, block_model=True, tuned_layers=True, lookup=True, width=TreeSettings.width
)
METHODS = {
    method.name: method
    for method in (
        Method(name="plain", max_depth=0, max_rows=0, open_rows=False, adaptive=False),
        Method(name="lookup", drafter="foredraft.drafters.lookup:LookupDrafter"),
        Method(name="chain", small_model=True),
        _TREE,
        Method(name="minedraft", small_model=True, overlap="always"),
        Method(name="smc", small_model=True, particles=True),
        Method(name="dflash", block_model=True, width=_BLOCK_WIDTH),
        Method(name="d2sd", block_model=True, width=_BLOCK_WIDTH, branches=_PAPERS_BRANCHES),
        Method(name="flexdraft", tuned_layers=True, width=_BLOCK_WIDTH),
        replace(_TREE, name="auto", overlap="if faster"),
    )
}


def find_method(spec: object) -> Method:
    """The method that `spec` names.

    `spec` is a key of `METHODS`, a settings object, or a drafter of the caller's own: a `Drafter` subclass, an
    instance of one, "module:Class" or "file.py:Class". The last two import the caller's code.
    """
    spec = next((name for name, settings in _SETTINGS.items() if isinstance(spec, settings)), spec)
    if isinstance(spec, str) and spec in METHODS:
        return METHODS[spec]
    if spec is None or (isinstance(spec, str) and ":" not in spec):
        raise ForedraftError(
            f"There is no method {spec!r}; use one of {', '.join(METHODS)}, or a drafter of your own as module:Class."
        )
    from foredraft.drafters.custom import find_drafter  # The commands' help must not wait for the engine to import.

    drafter = find_drafter(spec)
    name = drafter.__name__ if isinstance(drafter, type) else type(drafter).__name__
    kind = drafter.draft_kind if isinstance(drafter, type) else None
    return Method(name=name, drafter=drafter, small_model=kind == "small_model", block_model=kind == "dflash")


def with_settings(name: str, **settings: Any) -> str | MethodSettings:
    """For commands: what to pass as `method=`, given a name and those of `SETTING_NAMES` that are not None."""
    given = {key: value for key, value in settings.items() if value is not None}
    for key in given:
        if name not in (owners := [owner for owner, kind in _SETTINGS.items() if hasattr(kind, key)]):
            raise ForedraftError(
                f"{key} is among the settings of {', '.join(owners)}, not of {name}; drop it, or use --method "
                f"{owners[0]}."
            )
    return _SETTINGS[name](**given) if given else name


def choose_method(
    choice: object, *, draft_tokens: int | None, acceptance: str, overlap: bool, **placement: object
) -> Method:
    """Apply `LLM`'s arguments to a preset, and refuse those that do not go together.

    `placement` holds the arguments that say which draft model runs where.
    """
    own = asdict(choice) if isinstance(choice, MethodSettings) else {}
    rows, width, branches = (own.pop(key, None) for key in ("rows", "width", "branches"))
    method = replace(find_method(choice), **own)
    if draft_tokens is not None and not method.small_model:  # the block methods then draft as their papers do
        method = replace(method, width=1, always_branch=True)
    if width is not None:
        method = replace(method, width=width)
    if branches is not None:
        method = replace(method, branches=branches, always_branch=True)

    for argument, value in (*placement.items(), ("overlap", overlap is True or None)):
        if value is not None and not method.takes(argument) and method.tuned_layers:
            raise ForedraftError(f"The {method.name} method drafts in the target's own layers; drop {argument}.")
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
        most_rows = min(MAX_TREE_ROWS, depth * (min(method.width, 2) + method.branches))
        method = replace(method, max_depth=depth, max_rows=most_rows, open_rows=False, adaptive=False)
    return replace(method, max_rows=rows, open_rows=False) if rows else method
