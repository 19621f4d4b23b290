"""Renders a model's Jinja chat template, with the same variables, filters and tags as transformers provides."""

import functools
import json
from collections.abc import Iterable, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace

from foredraft.errors import ForedraftError, needing_extra
from foredraft.text.messages import Message, plain_data

MAX_TEMPLATE_CHARACTERS = 1 << 20
MAX_ADDED_CHARACTERS = 1 << 24
"""A prompt may have this many characters more than `_GROWTH` times those of its messages and variables."""
_GROWTH = 4
_MAX_RANGE_ITEMS = 1 << 26  # in all the loops of one rendering together
_MAX_NUMBER_BITS = 1 << 12

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# This marks the end of a message that is to be continued. Its last space shows whether the template trims messages.
_END_MARK = "FOREDRAFT_END_OF_FINAL_MESSAGE "


def check_size(characters: int, name: str) -> None:
    if characters > MAX_TEMPLATE_CHARACTERS:
        raise ForedraftError(f"{name} has more than {MAX_TEMPLATE_CHARACTERS} characters; replace it with a real one")


def select_template(templates: Mapping[str, str], requested: str | None, *, with_tools: bool) -> str:
    """Choose among a model's named templates. `requested` is one of their names, or the source of another template."""
    if requested is not None:
        return templates.get(requested, requested)
    name = "tool_use" if with_tools and "tool_use" in templates else "default"
    if name not in templates:
        raise TemplateError(f"none of the templates {', '.join(sorted(templates))} is the default")
    return templates[name]


def render_template(source: str, conversation: Iterable[Message], variables: Mapping[str, Any]) -> str:
    """Return the prompt for a conversation. A template is a program, so this can raise any exception.

    If the variable `continue_final_message` is true, the prompt ends inside the last message, so that the model
    continues it. The variable may also name the field to continue, which is otherwise `content`.
    """
    variables = dict(plain_data({"tools": None, "documents": None, **described_tools(variables)}))
    messages = [_with_reasoning_aliases(plain_data(message)) for message in conversation]
    continued = variables.pop("continue_final_message", False)
    variables.setdefault("add_generation_prompt", not continued)
    if not continued:
        return _render(source, variables, messages)

    if variables["add_generation_prompt"]:
        raise TemplateError("continue_final_message and add_generation_prompt exclude each other")
    key, final = continued if isinstance(continued, str) else "content", messages[-1]
    if not isinstance(text := final.get("reasoning_content" if key in REASONING_KEYS else key), str):
        raise TemplateError(f"the final message has no {key} to continue")
    final |= dict.fromkeys(REASONING_KEYS if key in REASONING_KEYS else [key], text + _END_MARK)
    prompt, found, rest = _render(source, variables, messages).rpartition(_END_MARK.strip())
    if not found or text.strip() not in prompt:
        raise TemplateError("it leaves out the final message, which therefore cannot be continued")
    return prompt if rest.startswith(" ") else prompt.rstrip()


def described_tools(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the variables with a JSON schema in place of each tool that is a Python function."""
    if (tools := variables.get("tools")) is None:
        return variables
    return {**variables, "tools": [_describe_function(tool) if callable(tool) else tool for tool in tools]}


def _render(source: str, variables: dict[str, Any], messages: list[Message]) -> str:
    """Run a template, and stop it once it has written or counted far more than any real one would."""
    room, items = MAX_ADDED_CHARACTERS + _GROWTH * len(repr((variables, messages))), 0

    def counted_range(*arguments: int) -> range:
        nonlocal items
        if (items := items + len(numbers := safe_range(*arguments))) > _MAX_RANGE_ITEMS:
            raise TemplateError(f"it loops more than {_MAX_RANGE_ITEMS} times")
        return numbers

    parts = []
    for part in _compile(source).generate({"range": counted_range, **variables}, messages=messages):
        if (room := room - len(part)) < 0:
            raise _too_much()
        parts.append(part)
    return "".join(parts)


def _too_much() -> TemplateError:
    return TemplateError(f"it adds more than {MAX_ADDED_CHARACTERS} characters to the messages")


def _describe_function(function: Any) -> dict[str, Any]:
    """Derive a tool's JSON schema from a Python function's type hints and docstring."""
    with needing_extra("transformers", "A tool that is a Python function"):
        from transformers.utils.chat_template_utils import get_json_schema

    return get_json_schema(function)


def _with_reasoning_aliases(message: Message) -> Message:
    """Offer any `reasoning_content` under all the names that templates read."""
    reasoning = message.get("reasoning_content")
    return message | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else message


class _Sandbox(ImmutableSandboxedEnvironment):
    """Also refuses the operations that could make gigabytes in one step."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(times, int) and len(repeated) * times > MAX_ADDED_CHARACTERS:
                raise _too_much()
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_NUMBER_BITS:
                raise TemplateError(f"it computes a number of more than {_MAX_NUMBER_BITS} bits")
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers. For inference its body is simply rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Jinja's `namespace`, without attributes such as `__html__`, which Python code outside the sandbox would call."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name}")
        Namespace.__setitem__(self, name, value)


class _DictFactory:
    """Stands for `dict` in templates. The class itself would offer unbound methods that change any dictionary."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        dict=_DictFactory(),
        namespace=_PublicNamespace,
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return sandbox.from_string(source)
