"""The table of methods. Each is a preset of the engine's choices, and nothing else branches on a method's name."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from foredraft.drafters.loading.settings import DraftSettings, FlexMode
from foredraft.errors import ForedraftError
from foredraft.params import MAX_DRAFT_TOKENS, SMCParams, check_float, check_int, fill_smc

if TYPE_CHECKING:
    from foredraft.drafters.base import Drafter
    from foredraft.drafters.loading.protocol import DraftSource

MAX_TREE_ROWS = 256
ANY_KIND = ("*",)
"""As `Method.kinds`, this stands for every entry of `KINDS`."""
_SMALL_MODELS = ("small_model", "translating")
_BLOCK_WIDTH = 4
_PAPERS_BRANCHES = 4


@dataclass(frozen=True, kw_only=True)
class TreeSettings:
    """The `tree` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """The most draft tokens that the target verifies for one request in a step."""
    width: int = 3
    """How many alternative tokens the small model offers after each node."""

    def __post_init__(self) -> None:
        _check_tree(self.rows, check_int("width", self.width, 1))


@dataclass(frozen=True, kw_only=True)
class DFlashSettings:
    """The `dflash` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """The most draft tokens that the target verifies for one request in a step."""
    width: int | None = None
    """How many alternative tokens each position of a block offers. None is 4, or the paper's 1 with `draft_tokens`."""

    def __post_init__(self) -> None:
        _check_tree(self.rows, self.width)


@dataclass(frozen=True, kw_only=True)
class Eagle3Settings:
    """The `eagle3` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """The most draft tokens that the target verifies for one request in a step."""
    width: int | None = None
    """How many alternative tokens the drafter offers after each node. None is 3, or a chain with `draft_tokens`."""

    def __post_init__(self) -> None:
        _check_tree(self.rows, self.width)


@dataclass(frozen=True, kw_only=True)
class D2SDSettings:
    """The `d2sd` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """The most draft tokens that the target verifies for one request in a step."""
    width: int | None = None
    """How many alternative tokens each position of a block offers, as in `DFlashSettings`."""
    branches: int | None = None
    """How many endings of a block are drafted again, the paper's K. None adapts from 0 to 4, or is 4 at fixed depth."""
    second: str | os.PathLike[str] | None = None
    """The second drafter, as a hub name or a folder. None is the one trained with the first, or else the first."""

    def __post_init__(self) -> None:
        _check_tree(self.rows, self.width)
        if self.branches is not None:
            check_int("branches", self.branches, 0, 16)


@dataclass(frozen=True, kw_only=True)
class FlexDraftSettings:
    """The `flexdraft` method with settings of your own. Pass it as `method=`."""

    rows: int | None = None
    """The most draft tokens that the target verifies for one request in a step."""
    width: int | None = None
    """How many alternative tokens each position of a block offers, as in `DFlashSettings`."""
    mode: FlexMode = "auto"
    """parallel drafts inside the target's pass, and sequential after it. auto takes the faster, step by step."""
    threshold: float = 0.0
    """A draft token that is less likely than this to be accepted is not verified, even if there is a row for it.

    With the bundled weights and one chain, 0.01 drops a third of the draft tokens and keeps the tokens a step.
    """

    def __post_init__(self) -> None:
        _check_tree(self.rows, self.width)
        if self.mode not in get_args(FlexMode):
            raise ForedraftError(f"There is no mode {self.mode!r}; use {', '.join(get_args(FlexMode))}.")
        check_float("threshold", self.threshold, 0, 1)


MethodSettings = TreeSettings | DFlashSettings | D2SDSettings | FlexDraftSettings | Eagle3Settings
MethodChoice: TypeAlias = "str | MethodSettings | type[Drafter] | Drafter"
_SETTINGS: dict[str, type[MethodSettings]] = {
    "tree": TreeSettings,
    "dflash": DFlashSettings,
    "d2sd": D2SDSettings,
    "flexdraft": FlexDraftSettings,
    "eagle3": Eagle3Settings,
}
SETTING_NAMES = tuple(dict.fromkeys(field.name for kind in _SETTINGS.values() for field in fields(kind)))


def _check_tree(rows: int | None, width: int | None) -> None:
    if rows is not None:
        check_int("rows", rows, 1, MAX_TREE_ROWS)
    if width is not None:
        check_int("width", width, 1, 16)


@dataclass(frozen=True, kw_only=True)
class Method(DraftSettings):
    """A preset of the engine's choices: what drafts, how draft tokens are accepted, and how the two are scheduled."""

    drafter: "str | type[Drafter] | Drafter | None" = None
    """The drafter, in any form that `find_method` takes. With None, the kind of draft model supplies its own."""
    kinds: tuple[str, ...] = ()
    """The keys in `KINDS` of the draft models that it can use, or `ANY_KIND`."""
    max_rows: int = 24
    """The most draft tokens that are verified for one request in a step."""
    open_rows: bool = True
    """Whether `max_rows` is only a default, which is raised on hardware where rows are cheap."""
    particles: bool = False
    """Whether sampled requests use SMC-SD without asking for it. The other fields then apply to greedy requests."""
    overlap: Literal["never", "if faster", "always"] = "never"
    """When one batch is drafted while another is verified."""
    fixed_overlap: bool = False
    """Whether fixing the draft length or the split of the threads also makes it overlap always, as in its paper."""
    lookup_memory: bool = False
    """Whether the drafter may draft from the text of earlier requests."""

    def uses(self, kind: str) -> bool:
        """Whether it can use the draft models that have this key in `KINDS`."""
        return self.kinds == ANY_KIND or kind in self.kinds

    def draft_kinds(self) -> "list[type[DraftSource]]":
        """The kinds of draft model that it can use, in order of preference."""
        from foredraft.drafters.loading.kinds import KINDS  # The commands' help must not wait for the engine to import.

        if unknown := set(self.kinds) - {*KINDS, *ANY_KIND}:
            raise ForedraftError(f"There is no kind of draft model {unknown.pop()!r}; use one of {', '.join(KINDS)}.")
        return [kind for key, kind in KINDS.items() if self.uses(key)]

    def takes(self, argument: str) -> bool:
        """Whether this argument of `LLM` means anything to the method."""
        match argument:
            case "draft":
                return bool(self.kinds)
            case "draft_device" | "draft_threads":
                return any(kind.runs_apart for kind in self.draft_kinds())
            case "overlap":
                return self.drafter is not None or self.takes("draft_device")
            case "draft_tokens":
                return self.max_depth > 0
            case "acceptance":  # Rejection sampling needs a plain chain from a small model.
                is_chain = self.width == 1 and self.drafter is None and not (self.lookup or self.particles)
                return is_chain and self.uses("small_model")
        return True

    def smc(self, asked: SMCParams | None) -> SMCParams | None:
        """The SMC-SD settings of a sampled request that asked for these, with every field filled in, or None."""
        smc = asked or (SMCParams() if self.particles else None)
        return smc and fill_smc(smc, None if self.adaptive else self.max_depth)


METHODS = {
    method.name: method
    for method in (
        Method(name="plain", max_depth=0, max_rows=0, open_rows=False, adaptive=False),
        Method(name="lookup", drafter="foredraft.drafters.lookup.drafter:LookupDrafter"),
        Method(name="chain", kinds=_SMALL_MODELS),
        Method(name="tree", kinds=ANY_KIND, lookup=True, width=TreeSettings.width),
        Method(name="minedraft", kinds=_SMALL_MODELS, overlap="if faster", fixed_overlap=True),
        Method(name="smc", kinds=("small_model",), particles=True),
        Method(name="dflash", kinds=("dflash",), width=_BLOCK_WIDTH),
        Method(name="d2sd", kinds=("dflash",), width=_BLOCK_WIDTH, branches=_PAPERS_BRANCHES),
        Method(name="flexdraft", kinds=("flexdraft",), width=_BLOCK_WIDTH),
        Method(name="eagle3", kinds=("eagle3",), width=TreeSettings.width),
        Method(name="auto", kinds=ANY_KIND, lookup=True, width=TreeSettings.width, overlap="if faster"),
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
    # The commands' help must not wait for the engine to import.
    from foredraft.drafters.loading.custom import find_drafter

    drafter = find_drafter(spec)
    name = drafter.__name__ if isinstance(drafter, type) else type(drafter).__name__
    kind = drafter.draft_kind if isinstance(drafter, type) else None
    return Method(name=name, drafter=drafter, kinds=(kind,) if kind else ())


def with_settings(name: str, **settings: Any) -> str | MethodSettings:
    """Turn a command's options into a `method=`: a settings object if any setting is not None, or else the name."""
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
    """Apply the arguments of `LLM` to the method that `choice` names, and refuse those that do not go together.

    `placement` holds `draft`, `draft_device` and `draft_threads`, which say which draft model runs where.
    """
    own = asdict(choice) if isinstance(choice, MethodSettings) else {}
    rows, width, branches = (own.pop(key, None) for key in ("rows", "width", "branches"))
    method = replace(find_method(choice), **own)
    if draft_tokens is not None and not method.uses("small_model"):  # Block methods then draft as their papers do.
        method = replace(method, width=1, always_branch=True)
    if width is not None:
        method = replace(method, width=width)
    if branches is not None:
        method = replace(method, branches=branches, always_branch=True)

    _check_arguments(method, acceptance, overlap, placement)
    if overlap or (method.fixed_overlap and (draft_tokens or placement.get("draft_threads")) is not None):
        method = replace(method, overlap="always")
    if acceptance == "rejection":
        method = replace(method, rejection=True)
    if draft_tokens is not None:
        depth = check_int("draft_tokens", draft_tokens, 1, MAX_DRAFT_TOKENS)
        if not method.takes("draft_tokens"):
            raise ForedraftError(f"The {method.name} method drafts nothing; drop draft_tokens, or use another method.")
        most_rows = min(MAX_TREE_ROWS, depth * (min(method.width, 2) + method.branches))
        method = replace(method, max_depth=depth, max_rows=most_rows, open_rows=False, adaptive=False)
    return replace(method, max_rows=rows, open_rows=False) if rows else method


def _check_arguments(method: Method, acceptance: str, overlap: object, placement: Mapping[str, object]) -> None:
    if not isinstance(overlap, bool):
        raise ForedraftError(f"overlap must be True or False, not {overlap!r}.")
    for argument, value in {**placement, "overlap": overlap or None}.items():
        if value is None or method.takes(argument):
            continue
        if method.kinds:
            cause = f"drafts in the target's own layers; drop {argument}"
        elif argument == "overlap":
            cause = "has no drafting to overlap; drop overlap, or use minedraft"
        else:
            cause = f"uses no draft model; drop {argument}, or use chain, tree or auto"
        raise ForedraftError(f"The {method.name} method {cause}.")
    if acceptance not in ("match", "rejection"):
        raise ForedraftError(f"There is no acceptance rule {acceptance!r}; use match or rejection.")
    if acceptance == "rejection" and not method.takes("acceptance"):
        raise ForedraftError(f"Rejection sampling needs a sampled chain, not {method.name}; use the chain method.")
