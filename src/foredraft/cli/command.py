"""What every subcommand does before its options are parsed: it finds its model, and reads the configuration file."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand

from foredraft.cli.config import COMMANDS, Config, read_config
from foredraft.errors import ForedraftError

NAMED = "foredraft.named"
"""The key in `Context.meta` of a `Named`."""

_MODEL_OPTIONS = ("-m", "--model")
_FILES = ("chat_template", "grammar", "json_schema")
_NOT_RAW = ("system", "chat_template", "chat_template_kwargs", "reasoning_effort")


class Named(NamedTuple):
    models: list[str]
    """As the user wrote them. Only `serve` may have several, or none."""
    arguments: list[str]
    """The rest of the command line."""
    config: Config


class Command(TyperCommand):
    """Takes the model as its first argument or with --model, under its own name or an alias."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        model = next((each for each in self.params if each.name == "model"), None)
        if model is None or not {"-h", "--help"}.isdisjoint(args):
            return super().parse_args(ctx, args)
        config, name = read_config(), str(self.name)
        models, rest = self._split(args, config, takes_option="--model" in model.opts)
        if name in COMMANDS:
            config.check(lambda other: _option_names(ctx.parent.command.commands[other]), name)
            default = (config.commands.get(name, {}) if name == "serve" else config.options(name, None)).get(
                "model", []
            )
            models = models or [*map(str, default if isinstance(default, list) else [default])]
        models = [*dict.fromkeys(models)] if name == "serve" else models[-1:]
        if name in COMMANDS:
            ctx.default_map = self._defaults(ctx, config, models[0] if len(models) == 1 else None, raw="--raw" in rest)
        ctx.meta[NAMED] = Named(models, rest, config)
        if len(models) == 1 or name == "serve":
            target = config.target(models[0]) if len(models) == 1 else ""
            rest = [f"--model={target}", *rest] if "--model" in model.opts else [*rest, target]
        return super().parse_args(ctx, list(rest))

    def _split(self, args: Sequence[str], config: Config, *, takes_option: bool) -> tuple[list[str], list[str]]:
        """The models that a command line names, and the rest of it."""
        words = list(self._words(args))
        models = [value for option, value, _ in words if takes_option and option in _MODEL_OPTIONS]
        words = [word for word in words if not (takes_option and word[0] in _MODEL_OPTIONS)]
        bare = [place for place, (option, _, _) in enumerate(words) if not option]
        if self.name != "serve":
            is_prompt = self.name == "generate" and len(bare) == 1 and _is_prompt(words[bare[0]][1], config)
            bare = [] if models or is_prompt else bare[:1]
        rest = [text for place, (_, _, texts) in enumerate(words) if place not in bare for text in texts]
        return [words[place][1] for place in bare] + models, rest

    def _words(self, args: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
        """Each option or argument: the option's name, the value, and how the two were written."""
        valued = {name for each in self.params if not getattr(each, "is_flag", True) for name in each.opts}
        remaining = iter(args)
        for word in remaining:
            if word == "--":
                yield word, "", [word]
                yield from (("", each, [each]) for each in remaining)
            elif word in valued:
                value = next(remaining, None)
                yield (word, value, [word, value]) if value is not None else ("?", "", [word])
            elif word.startswith("--"):
                yield *word.partition("=")[::2], [word]
            else:
                yield (word[:2], word[2:], [word]) if word.startswith("-") and word != "-" else ("", word, [word])

    def _defaults(self, ctx: Any, config: Config, model: str | None, *, raw: bool) -> dict[str, Any]:
        given, defaults = config.options(str(self.name), model), dict[str, Any]()
        for option in self.params:
            if (name := str(option.name)) in given and name != "model" and not (raw and name in _NOT_RAW):
                try:
                    defaults[name] = _as_typed(name, given[name], is_repeatable=option.multiple)
                    option.process_value(ctx, defaults[name])
                except typer.BadParameter as error:
                    raise ForedraftError(f"{name} in {config.path} is wrong: {error.message}") from None
        return defaults


def _as_typed(name: str, value: object, *, is_repeatable: bool) -> str | list[str]:
    """A value as the shell would have passed it, so that it is checked as a flag's is."""
    if is_repeatable:
        return list(map(str, value if isinstance(value, list) else [value]))
    if isinstance(value, list):
        raise typer.BadParameter("it takes one value, not a list")
    return os.path.expanduser(str(value)) if name in _FILES else str(value)


def _option_names(command: Any) -> set[str]:
    return {each.name for each in command.params if each.param_type_name == "option"}


def _is_prompt(word: str, config: Config) -> bool:
    """Whether the one argument of `generate` is its prompt. That needs a default model, and must name no other."""
    if "model" not in config.options("generate", None):
        return any(character.isspace() for character in word) and not os.path.exists(word)
    from foredraft.checkpoints.catalog import downloaded_models, full_name

    names = [*config.models, *(each.name for each in downloaded_models())]
    is_path = ("/" in word or word.endswith(".gguf")) and os.path.exists(word)
    return not (is_path or full_name(word, names))
