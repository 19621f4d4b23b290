"""The configuration file, which holds aliases for models and defaults for the options of the everyday commands."""

import difflib
import json
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foredraft.data.text import read_text
from foredraft.errors import ForedraftError

COMMANDS = ("generate", "chat", "serve")

Options = dict[str, Any]


@dataclass(frozen=True)
class Config:
    path: Path
    shared: Options = field(default_factory=dict)
    commands: Mapping[str, Options] = field(default_factory=dict)
    models: Mapping[str, Options] = field(default_factory=dict)
    """The options of each alias, or of a model by its own name."""

    def target(self, name: str) -> str:
        """The model that a name stands for."""
        return str(self.models.get(name, {}).get("model", name))

    def options(self, command: str, model: str | None) -> Options:
        """A model's own options override the command's, and those the shared ones."""
        return self.shared | self.commands.get(command, {}) | self.models.get(model or "", {})

    def check(self, names_of: Callable[[str], Collection[str]], first: str) -> None:
        """Refuse a key that is no option. The commands besides `first` are imported only if they might have it."""
        tables = [
            ("", self.shared, (first, *COMMANDS)),
            *((f"[{name}] in ", table, (name,)) for name, table in self.commands.items()),
            *((f"[models.{name}] in ", table, (first, *COMMANDS)) for name, table in self.models.items()),
        ]
        for place, table, commands in tables:
            for key in table:
                if not any(key in names_of(command) for command in commands):
                    near = difflib.get_close_matches(key, {name for each in commands for name in names_of(each)}, 1)
                    remedy = f"did you mean {near[0]}?" if near else "--help lists the options"
                    raise ForedraftError(f"{place}{self.path} sets {key!r:.100}, which is no option; {remedy}")


def read_config() -> Config:
    chosen = os.environ.get("FOREDRAFT_CONFIG")
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "foredraft", "config.toml")
    path = Path(os.path.expanduser(chosen or default))
    if chosen == "off" or not (chosen or os.path.lexists(path)):
        return Config(path)
    try:
        content = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ForedraftError(f"{path} is not valid TOML ({error}); correct it") from None

    def options(name: str, table: object) -> Options:
        if not isinstance(table, dict):
            raise ForedraftError(f"{name} in {path} must be a table; write [{name}] on a line, and then its options")
        return {key.replace("-", "_"): _as_argument(value) for key, value in table.items()}

    tables, commands = content.pop("models", {}), {name: content.pop(name, {}) for name in COMMANDS}
    options("models", tables)
    return Config(
        path,
        options("", content),
        {name: options(name, table) for name, table in commands.items()},
        {
            name: {"model": table} if isinstance(table, str) else options(f"models.{name}", table)
            for name, table in tables.items()
        },
    )


def _as_argument(value: object) -> object:
    """A table stands for the JSON that an option such as --chat-template-kwargs takes."""
    return json.dumps(value, default=str) if isinstance(value, dict) else value
