"""Tool calls that are not JSON, and their translation to and from JSON.

    xml      <function=weather> <parameter=city> Oslo </parameter> </function>, with each on a line of its own
    atem     <atem:invoke name="weather"> <atem:parameter name="city">Oslo</atem:parameter> </atem:invoke>
    gemma    call:weather{city:<|"|>Oslo<|"|>}
    python   [weather(city='Oslo'), time()]

Reading goes token by token, so that numbers reach the client as the model wrote them. The first three have no escapes,
so a closing tag or quote ends a value only if what follows it can follow a value.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from foredraft.text.argument_types import Allowed, allowed_values

Syntax = Literal["json", "xml", "atem", "gemma", "python"]
Schemas = Mapping[str, Mapping[str, Any] | None]
"""The schema of each function's arguments, by the function's name."""
Call = tuple[str, str]
"""A function's name, and its arguments as JSON."""

GAP = r"[ \t\r\n]{0,8}"
GEMMA_QUOTE = '<|"|>'
AFTER_GEMMA_STRING = r"\s*[,:}\]]"
GEMMA_KEY = r"[^\s:,{}\[\]<](?:[^:,{}\[\]<]*[^\s:,{}\[\]<])?"
PYTHON_KEY = r"[^\s=,<'\x22(){}\[\]](?:[^=,<'\x22(){}\[\]]*[^\s=,<'\x22(){}\[\]])?"
XML_KEY = r"[^\x22>\n]+"
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


class XmlTags(NamedTuple):
    """`function` and `parameter` are each followed by a name and `name_end`."""

    function: str
    parameter: str
    name_end: str
    parameter_end: str
    function_end: str
    padding: str
    """What may stand on either side of a value, and is no part of it."""

    @property
    def after_value(self) -> str:
        return f"{GAP}(?:{re.escape(self.parameter)}|{re.escape(self.function_end)})"


XML_TAGS: dict[Syntax, XmlTags] = {
    "xml": XmlTags("<function=", "<parameter=", ">", "</parameter>", "</function>", "\n"),
    "atem": XmlTags('<atem:invoke name="', '<atem:parameter name="', '">', "</atem:parameter>", "</atem:invoke>", ""),
}

_LITERAL = "(?P<literal>True|False|None)"
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_JSON_TOKENS = re.compile(f"(?s){_JSON_STRING}?|{_LITERAL}")
_GEMMA_STRING = f"{re.escape(GEMMA_QUOTE)}(?P<text>.*?){re.escape(GEMMA_QUOTE)}(?={AFTER_GEMMA_STRING})"
_GEMMA_CALL = re.compile(rf"(?s)\s*call:([^{{]+)(\{{(?:(?>{_GEMMA_STRING})|[^<])*+)(?=<tool_call\|>)")
_GEMMA_TOKENS = re.compile(rf"(?s){_GEMMA_STRING}|(?<=[{{,])\s*(?P<key>{GEMMA_KEY})\s*:|{_LITERAL}")
_PYTHON_STRING = rf"'(?:[^'\\]|\\.)*+'|{_JSON_STRING}"
_PYTHON_CALLS = re.compile(rf"""(?s)(?:{_PYTHON_STRING}|[^<'"])*+(?=<)""")
_PYTHON_TOKENS = re.compile(
    rf"(?s)(?P<text>{_PYTHON_STRING})|(?<![\w.:-])(?P<name>[\w.:-]++)\(|(?P<end>\))"
    rf"|(?<=[(,])\s*(?P<key>{PYTHON_KEY})\s*=|{_LITERAL}|[^\w'\"]|\w+"
)
_ESCAPE = re.compile(r"(?s)\\(U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"'}


def read_calls(syntax: Syntax, text: str, schemas: Schemas) -> tuple[list[Call], int] | None:
    """Return the calls at the start of a text that follows an opener, and their end. None if they have not ended."""
    if tags := XML_TAGS.get(syntax):
        return _read_xml(tags, text, schemas)
    if syntax == "python":
        found = _PYTHON_CALLS.match(text)
        return found and (list(_read_python(found[0])), found.end())
    found = _GEMMA_CALL.match(text)
    return found and ([(found[1], _GEMMA_TOKENS.sub(_gemma_token, found[2].rstrip()))], found.end())


def write_calls(syntax: Syntax, calls: Sequence[tuple[str, object]]) -> list[str]:
    """Return what goes between each opener and its closer."""
    named = [(name, arguments if isinstance(arguments, dict) else {}) for name, arguments in calls]
    if syntax == "gemma":
        return [f"call:{name}{_gemma(arguments)}" for name, arguments in named]
    if tags := XML_TAGS.get(syntax):
        return [_xml(tags, name, arguments) for name, arguments in named]
    listed = (f"{name}({', '.join(f'{key}={_python(each)}' for key, each in own.items())})" for name, own in named)
    return [f"[{', '.join(listed)}]"]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _xml(tags: XmlTags, name: str, arguments: Mapping[str, object]) -> str:
    lines = [tags.function + name + tags.name_end]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else _json(value)
        lines.append(tags.padding.join([tags.parameter + key + tags.name_end, text, tags.parameter_end]))
    return "\n".join(["", *lines, tags.function_end, ""])


def _python(value: object) -> str:
    return _json(value) if isinstance(value, str) else repr(value)


def _gemma(value: object) -> str:
    if isinstance(value, dict):
        keys = (key if re.fullmatch(GEMMA_KEY, key) else _gemma(key) for key in map(str, value))
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in zip(keys, value.values(), strict=True)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else _json(value)


def _gemma_token(found: re.Match[str]) -> str:
    if found["key"]:
        return f"{_json(found['key'])}:"
    return PYTHON_LITERALS[found["literal"]] if found["literal"] else _json(found["text"])


def _read_python(text: str) -> Iterator[Call]:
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


def _read_xml(tags: XmlTags, text: str, schemas: Schemas) -> tuple[list[Call], int] | None:
    function, parameter, name_end, parameter_end, function_end, padding = map(re.escape, tags)
    if not (head := re.match(rf"\s*(?:{function})?({XML_KEY}){name_end}", text)):
        return None
    name, at, members = head[1], head.end(), []
    while key := re.compile(rf"\s*{parameter}([^\n]+?){name_end}(?:{padding})?").match(text, at):
        allowed = allowed_values(schemas.get(name) or {}, key[1])
        is_json = text.startswith(("[", "{"), key.end()) and not allowed.has_strings
        body = f'(?:{_JSON_STRING}|[^"<])*+' if is_json else ".*?"
        ending = f"(?:{padding})?{parameter_end}(?={tags.after_value})"
        if not (value := re.compile(f"(?s)({body}){ending}").match(text, key.end())):
            return None
        members.append(f"{_json(key[1])}: {_xml_value(value[1], allowed)}")
        at = value.end()
    end = re.compile(rf"\s*{function_end}").match(text, at)
    return end and ([(name, "{" + ", ".join(members) + "}")], end.end())


def _xml_value(text: str, allowed: Allowed) -> str:
    """Nothing marks a string in this syntax, so a text that may be one is JSON only if that gives an allowed type."""
    as_json = _JSON_TOKENS.sub(lambda found: PYTHON_LITERALS.get(found[0], found[0]), text.strip())
    try:
        value = json.loads(as_json, parse_constant=int)  # JSON has no NaN or Infinity, and `int` refuses them.
    except (ValueError, RecursionError):
        return _json(text)
    is_other = text == text.strip() and not isinstance(value, str) and allowed.has(value) and not allowed.lists(text)
    return as_json if is_other or not allowed.has_strings else _json(text)
