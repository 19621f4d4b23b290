"""A structured answer has only the keys that its schema declares, unless the schema allows others."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from foredraft import StructuredOutputsParams
from foredraft.sampling.structured.definition import write_definition
from foredraft.sampling.structured.spec import GrammarSpec

NAME, AGE = ({"type": "object", "properties": {key: {"type": "integer"}}} for key in ("name", "age"))
TREE = {"type": "object", "properties": {"name": {}, "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
DEFINED = {"$defs": {"name": NAME}}
REFERENCE = {"$ref": "#/$defs/name"}


def fits(schema, value):
    structure = vars(StructuredOutputsParams(json=schema, strict=False))
    matcher = LLMatcher(LLTokenizer("byte"), write_definition(GrammarSpec(structure=structure)), log_level=0)
    assert not matcher.is_error()
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        (NAME, lambda more: {"name": 1} | more),
        (NAME | {"required": ["name", "id"]}, lambda more: {"name": 1, "id": 2} | more),
        (NAME | {"not": {"required": ["x"]}}, lambda more: {"name": 1} | more),
        ({"type": "array", "items": NAME}, lambda more: [{"name": 1} | more]),
        ({"type": "object", "additionalProperties": NAME}, lambda more: {"any": {"name": 1} | more}),
        (DEFINED | {"properties": {"who": REFERENCE}}, lambda more: {"who": {"name": 1} | more}),
        ({"anyOf": [NAME, AGE]}, lambda more: {"age": 1} | more),
        ({"allOf": [NAME, AGE]}, lambda more: {"name": 1, "age": 2} | more),
        (DEFINED | {"allOf": [REFERENCE, AGE]}, lambda more: {"name": 1, "age": 2} | more),
        (NAME | {"anyOf": [AGE, {"required": ["name"]}]}, lambda more: {"name": 1, "age": 2} | more),
        (TREE, lambda more: {"name": 1, "next": {"name": 2, "next": None} | more}),
    ],
)
def test_an_undeclared_key_is_ruled_out(schema, place):
    assert fits(schema, place({}))
    assert not fits(schema, place({"other": 3}))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        NAME | {"additionalProperties": True},
        NAME | {"patternProperties": {"^o": {}}},
        {"allOf": [NAME, {"additionalProperties": {"type": "integer"}}]},
    ],
)
def test_a_schema_may_allow_other_keys(schema):
    assert fits(schema, {"name": 1, "other": 3})
