"""The kinds of tools in the Responses API, each offered to the model as a plain function."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from foredraft.server.errors import ApiError
from foredraft.server.protocols.fields import MAX_NAME_LENGTH, Json, is_hosted, not_served

CUSTOM_INPUT = "input"
"""A custom tool takes free text. The model writes it as this one argument."""

_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}
_DEFAULT_NAMESPACE = "functions"


class Origin(NamedTuple):
    """A tool as its client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class Toolbox:
    """The tools of one request. Its input can bring more, and a tool that is defined again keeps its place."""

    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}
        """The tools of a chat completion, by the names that the model sees."""
        self.origins: dict[str, Origin] = {}

    def add(self, tools: Iterable[object]) -> list[str]:
        """Offer some tools, and return the names that the model sees."""
        names = []
        for origin, function in _functions(tools):
            name = flat_name(origin.name, origin.namespace)
            if len(name) > MAX_NAME_LENGTH:
                raise ApiError(400, f"A tool's name may have {MAX_NAME_LENGTH} characters; shorten it.", param="tools")
            if self.origins.setdefault(name, origin) != origin:
                raise ApiError(400, f"Two tools would be called {name!r:.200}; rename one.", param="tools")
            self.functions[name] = {"type": "function", "function": function | {"name": name}}
            names.append(name)
        return names


def flat_name(name: str, namespace: object = None) -> str:
    """No chat template knows namespaces, and a dot is not safe in every model's format of a call."""
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


def tool_choice(choice: str | Json) -> str | Json:
    """Return a chat completion's `tool_choice`."""
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            (allowed := Toolbox()).add(tools)
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*allowed.functions.values()]}}
        case {"type": "function" | "custom", "name": str(name)}:
            return {"type": "function", "function": {"name": flat_name(name, choice.get("namespace"))}}
    raise not_served("A tool_choice", choice, "tool_choice")


def _functions(tools: Iterable[object], namespace: str | None = None) -> Iterator[tuple[Origin, Json]]:
    for tool in tools:
        match tool:
            case {"type": "function", "name": str(name), **rest}:
                yield Origin("function", name, namespace), _definition(rest)
            case {"type": "custom", "name": str(name), **rest}:
                yield Origin("custom", name, namespace), _custom_definition(rest)
            case {"type": "tool_search", "execution": "client", **rest}:
                yield Origin("tool_search", "tool_search"), _definition(rest)
            case {"type": "namespace", "name": str(name), "tools": list(members), **rest} if namespace is None:
                about = rest.get("description")
                for origin, function in _functions(members, name):  # The first one carries the namespace's own words.
                    yield origin, function | (_described(about, function.get("description")) if about else {})
                    about = None
            case _ if not is_hosted(tool):
                raise not_served("A tool", tool, "tools")


def _definition(tool: Mapping[Any, object]) -> Json:
    return {key: tool[key] for key in ("description", "parameters", "strict") if key in tool}


def _custom_definition(tool: Mapping[Any, object]) -> Json:
    """The tool's grammar is shown to the model, and is not enforced."""
    form = f'Give the raw text as "{CUSTOM_INPUT}".'
    match tool:
        case {"format": {"type": "grammar", "syntax": str(syntax), "definition": str(grammar)}}:
            form += f" It must follow this {syntax} grammar:\n{grammar.strip()}"
    return _described(tool.get("description"), form) | {"parameters": _CUSTOM_PARAMETERS}


def _described(*paragraphs: object) -> Json:
    return {"description": "\n\n".join(str(each) for each in paragraphs if each)}
