"""Gets tools' definitions into the prompt, where a template renders none or fails on a sparse or unusual one."""

import json
from typing import Any

from foredraft.text.chat_format import ChatFormat
from foredraft.text.messages import Message
from foredraft.text.probes import USER

_TOOLS_PROMPT = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\nTo call one, write its name and arguments so:\n{call}"
)
_NO_PARAMETERS = {"type": "object", "properties": {}}
_SHAPES = {"description": str, "properties": dict, "required": list, "enum": list, "oneOf": list, "anyOf": list}


def with_tools_as_text(history: list[Message], tools: list[Any], chat_format: ChatFormat) -> list[Message]:
    """List the tools in the system message, and show how to call one."""
    listed = "\n".join(_text(_function(tool)) for tool in tools)
    example = chat_format.tool_format.write([("NAME", {"ARGUMENT": "VALUE"})])
    system = [history[0]["content"]] if history[0]["role"] in ("system", "developer") else []
    content = "\n\n".join([*system, _TOOLS_PROMPT.format(tools=listed, call=example)])
    return [{"role": "system", "content": content}, *history[len(system) :]]


def renderable(tool: Any, chat_format: ChatFormat) -> Any:
    """Return the tool in the first of three forms that the template renders, or as it is if there is none.

    The second form has every usual field. The third has its schema only as part of its description.
    """
    if not isinstance(function := _function(tool), dict):
        return tool
    description, schema = _text(function.get("description") or ""), function.get("parameters") or _NO_PARAMETERS
    complete = {"description": description, "parameters": _NO_PARAMETERS | _tidied(schema)}
    described = {"description": f"{description} Its parameters: {_text(schema)}".lstrip(), "parameters": _NO_PARAMETERS}
    forms = (tool, *({"type": "function", "function": function | fields} for fields in (complete, described)))
    return next((form for form in forms if chat_format.probes.render(USER, tools=[form])), tool)


def _function(tool: Any) -> Any:
    return tool.get("function", tool) if isinstance(tool, dict) else tool


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _tidied(schema: object) -> dict[str, Any]:
    """Give each keyword the type that templates assume. This changes only the prompt, and not what is enforced."""
    if not isinstance(schema, dict):
        return {}
    result: dict[str, Any] = schema | {key: _text(schema[key]) for key in ["description"] if schema.get(key)}
    result = {key: value for key, value in result.items() if isinstance(value, _SHAPES.get(key, object))}
    if "default" in result and result.keys() & {"enum", "oneOf"}:  # gpt-oss's template adds it to a string.
        result["default"] = _text(result["default"])
    if "properties" in result:
        result["properties"] = {name: _tidied(each) for name, each in result["properties"].items()}
    if isinstance(result.get("items"), dict):
        result["items"] = _tidied(result["items"])
    return result | {key: list(map(_tidied, result[key])) for key in ("oneOf", "anyOf") if key in result}
