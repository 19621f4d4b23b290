"""Tool calls that are not JSON, and their translation to and from JSON.

    xml      <function=weather> <parameter=city> Oslo </parameter> </function>, with each on a line of its own
    gemma    call:weather{city:<|"|>Oslo<|"|>}
    python   [weather(city='Oslo'), time()]

Reading goes token by token, so that numbers reach the client as the model wrote them.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

Syntax = Literal["json", "xml", "gemma", "python"]
Schemas = Mapping[str, Mapping[str, Any] | None]
"""The schema of each function's arguments, by the function's name."""

GEMMA_QUOTE = '<|"|>'
GEMMA_KEY = r"[^\s:,{}\[\]<][^:,{}\[\]<]*"
PYTHON_KEY = r"[A-Za-z_][A-Za-z0-9_-]*"
XML_KEY = r"[^>\n]+"
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}

_LITERAL = "(?P<literal>True|False|None)"
_GEMMA_TOKENS = re.compile(
    rf"(?s){re.escape(GEMMA_QUOTE)}(?P<text>.*?){re.escape(GEMMA_QUOTE)}|(?<=[{{,])\s*(?P<key>{GEMMA_KEY}):|{_LITERAL}"
)
_PYTHON_TOKENS = re.compile(
    rf"""(?s)(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<![\w.:-])(?P<name>[\w.:-]++)\(|(?P<end>\))"""
    rf"|(?<![\w-])(?P<key>(?>{PYTHON_KEY}))\s*=|{_LITERAL}|[^\w'\"]|\w+"
)
_ESCAPE = re.compile(r"(?s)\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"'}
_XML_PARAMETER = re.compile(rf"(?s)<parameter=({XML_KEY})>\n?(.*?)\n?</parameter>")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def read_calls(syntax: Syntax, text: str, schemas: Schemas) -> Iterator[tuple[str, str]]:
    """Yield the name and the arguments, as JSON, of each call in the text between an opener and its closer."""
    if syntax == "python":
        yield from _read_python(text)
    elif syntax == "gemma" and (found := re.fullmatch(r"(?s)\s*call:([^{]+)(\{.*\})\s*", text)):
        yield found[1], _GEMMA_TOKENS.sub(_gemma_token, found[2])
    elif syntax == "xml" and (found := re.match(r"\s*<function=([^>\n]+)>", text)):
        schema = schemas.get(found[1]) or {}
        members = (f"{_json(key)}: {_xml_value(value, key, schema)}" for key, value in _XML_PARAMETER.findall(text))
        yield found[1], "{" + ", ".join(members) + "}"


def write_calls(syntax: Syntax, calls: Sequence[tuple[str, object]]) -> list[str]:
    """Return what goes between each opener and its closer."""
    named = [(name, arguments if isinstance(arguments, dict) else {}) for name, arguments in calls]
    if syntax == "gemma":
        return [f"call:{name}{_gemma(arguments)}" for name, arguments in named]
    if syntax == "xml":
        return [f"\n<function={name}>\n{''.join(map(_xml, own.items()))}</function>\n" for name, own in named]
    listed = (f"{name}({', '.join(f'{key}={_python(each)}' for key, each in own.items())})" for name, own in named)
    return [f"[{', '.join(listed)}]"]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _xml(member: tuple[str, object]) -> str:
    key, value = member
    return f"<parameter={key}>\n{value if isinstance(value, str) else _json(value)}\n</parameter>\n"


def _python(value: object) -> str:
    return _json(value) if isinstance(value, str) else repr(value)


def _gemma(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else _json(value)


def _gemma_token(found: re.Match[str]) -> str:
    if found["key"]:
        return f"{_json(found['key'].rstrip())}:"
    return PYTHON_LITERALS[found["literal"]] if found["literal"] else _json(found["text"])


def _read_python(text: str) -> Iterator[tuple[str, str]]:
    name, pieces = "", list[str]()
    for found in _PYTHON_TOKENS.finditer(text):
        if found["name"]:
            name, pieces = found["name"], []
        elif found["end"]:
            yield from [(name, "{" + "".join(pieces) + "}")] if name else ()
            name = ""
        elif found["text"]:
            pieces.append(_json(_unescaped(found["text"][1:-1])))
        else:
            pieces.append(f"{_json(found['key'])}: " if found["key"] else PYTHON_LITERALS.get(found[0], found[0]))


def _unescaped(text: str) -> str:
    """As in Python, an unknown escape keeps its backslash. As in JSON, two escapes may make one character."""
    plain = _ESCAPE.sub(lambda each: chr(int(each[1][1:], 16)) if each[1][1:] else _ESCAPED.get(each[1], each[0]), text)
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _xml_value(text: str, key: str, schema: Mapping[str, Any]) -> str:
    """Nothing marks a string in this syntax, so the text is JSON only if that gives a type that the schema allows."""
    as_json = PYTHON_LITERALS.get(text.strip(), text.strip())
    try:
        kind = _TYPES.get(type(json.loads(as_json, parse_constant=str)), "null")
    except (ValueError, RecursionError):
        return _json(text)
    owners = (each.get("properties") for each in _alternatives(schema, schema))
    declared = [each[key] for each in owners if isinstance(each, dict) and key in each]
    allowed = {name for each in _alternatives(declared, schema) for name in _types(each)}
    return _json(text) if kind == "string" or ("string" in allowed and kind not in allowed) else as_json


def _alternatives(start: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schemas in `start`, and all that they combine or refer to."""
    pending, followed = [start], set()
    while pending:
        if isinstance(schema := pending.pop(), list):
            pending += schema
        elif isinstance(schema, Mapping):
            yield schema
            pending += (schema.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
            if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
                followed.add(reference)
                target: object = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, Mapping) else None
                pending.append(target)


def _types(schema: Mapping[str, Any]) -> Iterator[str]:
    named, values = schema.get("type", []), [schema["const"]] if "const" in schema else schema.get("enum")
    for name in named if isinstance(named, list) else [named]:
        yield {"str": "string", "integer": "number", "int": "number", "float": "number"}.get(str(name), str(name))
    yield from (_TYPES.get(type(value), "null") for value in values) if isinstance(values, list) else ()
    yield from ["null"] if schema.get("nullable") else ()
