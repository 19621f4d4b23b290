"""Rewrites any JSON schema as one that can be enforced, by leaving out the keywords that cannot.

The result allows every value that the original does. It has one spelling for each idea, and its only references lead
into its own `$defs`.
"""

import functools
import json
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

Schema = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_UNENFORCEABLE = (
    *("not", "if", "contains", "uniqueItems", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_CONSTRAINTS = {
    *("type", "enum", "properties", "required", "patternProperties", "propertyNames", "items", "prefixItems"),
    *("anyOf", "oneOf", "allOf", "$ref", *NUMBER_KEYWORDS, *STRING_KEYWORDS, *_COUNTS, *_UNENFORCEABLE),
}
# Hand-written schemas often have the names of Python's types.
_PYTHON_TYPES = {"int": "integer", "float": "number", "str": "string", "bool": "boolean"}
_PYTHON_TYPES |= {"list": "array", "tuple": "array", "dict": "object", "none": "null"}
_LARGEST_BOUND = 2**63  # Schemas give larger bounds only to say that a number fits its type.
_LARGEST_COUNT = 2**31


class Relaxed:
    """The enforceable part of a schema."""

    def __init__(self, original: Schema) -> None:
        self.ignored: list[str] = []
        """The keywords that were left out, or whose values were corrected."""
        self._original = original
        self._targets: list[object] = []
        self._numbers: dict[str, int] = {}
        root = self._relax(original)
        definitions = [self._relax(target) for target in self._targets]  # The list grows while it is read.
        self.schema: Schema = root if isinstance(root, dict) else {}
        if definitions:
            self.schema["$defs"] = {str(number): each for number, each in enumerate(definitions)}

    def _relax(self, schema: object) -> Schema | bool:
        if not isinstance(schema, dict):
            return schema is not False
        if schema.get("not") in ({}, True):  # zod writes this for a value that cannot occur.
            return False
        kept: Schema = {}
        for keyword, value in _modernised(schema).items():
            if (enforced := self._keyword(keyword, value)) is None and keyword in _CONSTRAINTS:
                self.ignored.append(keyword)
            kept |= enforced or {}
        for group in (NUMBER_KEYWORDS, ("pattern", "minLength", "maxLength", "format")):
            self._drop_unless_compiled(kept, group)
        if "patternProperties" in schema and "patternProperties" not in kept:
            kept["additionalProperties"] = True
        return {"anyOf": [kept, {"type": ["null"]}]} if schema.get("nullable") is True else kept

    def _keyword(self, keyword: str, value: Any) -> Schema | None:
        """Return the keywords that enforce this one, or None if none do."""
        match keyword, value:
            case "type", list() if types := self._types(value):
                return {"type": types}
            case "properties", dict():
                return {keyword: {name: self._relax(each) for name, each in value.items()}}
            case "patternProperties", dict() if _compiles(json.dumps({keyword: dict.fromkeys(value, True)})):
                return {keyword: {pattern: self._relax(each) for pattern, each in value.items()}}
            case "items" | "additionalProperties" | "propertyNames", dict() | bool():
                return {keyword: self._relax(value)}
            case "anyOf" | "oneOf", [_, *_]:
                return {"anyOf": [each for each in map(self._relax, value) if each is not False] or [True]}
            case "allOf" | "prefixItems", [_, *_]:
                return {keyword: list(map(self._relax, value))}
            case "$ref", str() if (number := self._definition(value)) is not None:
                return {keyword: f"#/$defs/{number}"}
            case "required", list():
                return {keyword: list(dict.fromkeys(name for name in value if isinstance(name, str)))}
            case "format", str():
                name = "uuid" if value.startswith("uuid") else value
                return {keyword: name} if _compiles(json.dumps({"type": "string", keyword: name})) else None
            case ("enum", [_, *_]) | ("pattern", str()):
                return {keyword: value}
            case _, bool():
                return {} if (keyword, value) == ("uniqueItems", False) else None
            case _, int() if keyword in _COUNTS and 0 <= value < _LARGEST_COUNT:
                return {keyword: value}
            case _, int() | float() if keyword in NUMBER_KEYWORDS and abs(value) < _LARGEST_BOUND:
                return {keyword: value}
        return None

    def _types(self, names: list[object]) -> list[str]:
        """Return JSON Schema's names for the types, or none if one of them is unknown."""
        types = [_PYTHON_TYPES.get(name := str(each).lower(), name) for each in names]
        if types != names:
            self.ignored.append("type")
        return types if all(each in TYPES for each in types) else []

    def _drop_unless_compiled(self, schema: Schema, keywords: tuple[str, ...]) -> None:
        """Drop these keywords, from the first on, until llguidance compiles the rest of them."""
        kind = "number" if keywords is NUMBER_KEYWORDS else "string"
        while present := {keyword: schema[keyword] for keyword in keywords if keyword in schema}:
            if _compiles(json.dumps({"type": kind, **present})):
                return
            self.ignored.append(first := next(iter(present)))
            del schema[first]

    def _definition(self, reference: str) -> int | None:
        """Return the number in `$defs` of what a reference names, or None if that is not a part of the schema."""
        if reference not in self._numbers:
            if (target := resolve(self._original, reference)) is None:
                return None
            self._numbers[reference] = len(self._targets)
            self._targets.append(target)
        return self._numbers[reference]


def resolve(schema: Schema, reference: str) -> object:
    """Return the part of the schema that a reference names, or None if there is none."""
    start, *path = unquote(reference).split("/")
    target: Any = schema if start == "#" else None
    for step in path:
        options = {str(index): each for index, each in enumerate(target)} if type(target) is list else target
        target = options.get(step.replace("~1", "/").replace("~0", "~")) if type(options) is dict else None
    return target


def _modernised(schema: Schema) -> Schema:
    """Replace the spellings of older drafts of JSON Schema, and those that another keyword makes unnecessary."""
    schema = dict(schema)
    if "type" in schema and not isinstance(schema["type"], list):
        schema["type"] = [schema["type"]]
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if schema.get(exclusive) is True and bound in schema:
            schema[exclusive] = schema.pop(bound)
    return schema


@functools.cache
def _compiles(schema: str) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
