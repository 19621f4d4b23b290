"""The grammar of a tool's arguments, against the jsonschema library: it allows every valid call and no other."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from foredraft import ForedraftError, StructuredOutputsParams
from foredraft.sampling.structured.definition import write_definition
from foredraft.sampling.structured.spec import GrammarSpec

BYTES = LLTokenizer("byte")


def matcher_of(spec):
    matcher = LLMatcher(BYTES, write_definition(spec), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def tool(schema, strict=False):
    function = {"name": "f", "parameters": schema, "strict": strict}
    return matcher_of(GrammarSpec(frame="start: arguments_0", functions=[function]))


def allows(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def holding(schema):
    return {"properties": {"x": schema}, "required": ["x"]}


WEATHER = {"properties": {"unit": {"enum": ["°C", "m/s"]}, "city": {"type": "string"}}, "required": ["city"]}
TREE = {"properties": {"value": {"type": "integer"}, "left": {"$ref": "#"}}, "required": ["value"]}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            WEATHER,
            [
                '{"city": "Paris", "unit": "°C"}',
                '{"unit":"\\u00B0C","city":"Z\\u00fcrich \\/ \\ud83d\\ude00"}',
                '{\n    "city": "",\n    "unit": "m\\/s"\n}',
            ],
            ["{}", '{"city": "a", "city": "b"}', '{"city": "a", "required": ["city"]}', '{"city": "\\ud83d"}'],
        ),
        (WEATHER | {"additionalProperties": {"type": "null"}}, ['{"z": null, "city": "a"}'], ['{"city": null}']),
        (TREE, ['{"left": {"left": {"value": 1}, "value": 2}, "value": 3}'], ['{"left": {}, "value": 1}']),
        (None, ["{}", "{ }"], ['{"a": 1}']),
        ({"properties": {}}, ["{}"], ['{"a": 1}']),
        ({"type": "object"}, ['{"a": [1, {"b": null}], "c": -1.5e3}'], ["[]"]),
        (holding({"type": "object"}), ['{"x": {"any": true}}'], ['{"x": 1}']),
        (
            holding({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}),
            ['{"x": 1e-5}', '{"x": 2.5E-04}', '{"x": 5e-1}', '{"x": 0.25}'],
            ['{"x": 6e-1}', '{"x": 1e0}', '{"x": 0}'],
        ),
        (holding({"type": "integer", "maximum": 2000}), ['{"x": 2e3}', '{"x": -7}'], ['{"x": 3e3}', '{"x": 1e-1}']),
        (holding({"type": "string", "maxLength": 2}), ['{"x": "\\u00fc\\/"}'], ['{"x": "abc"}']),
        (
            holding({"type": "array", "prefixItems": [{"const": 1}, {"const": "a"}], "items": False, "minItems": 1}),
            ['{"x": [1]}', '{"x": [ 1,"a" ]}'],
            ['{"x": []}', '{"x": [1, "a", 1]}'],
        ),
        (
            {"properties": {f"k{number}": {"const": number} for number in range(70)}, "required": ["k0"]},
            ['{"k0": 0, "k69": 69}'],
            ['{"k1": 1}'],
        ),
        (holding({"const": "\x00\x7f"}), ['{"x": "\\u0000\x7f"}', '{"x": "\\u0000\\u007f"}'], ['{"x": ""}']),
        (holding({"type": "string", "maxLength": 0}), ['{"x": ""}'], ['{"x": "a"}']),
        (holding({"type": "object", "minProperties": 0}), ['{"x": {"a": 1}}'], ['{"x": 1}']),
    ],
)
def test_every_spelling_of_a_valid_call_is_allowed(schema, good, bad, strict):
    matcher = tool(schema, strict)
    assert [text for text in good if not allows(matcher, text)] == []
    assert [text for text in bad if allows(matcher, text)] == []


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        ({"type": "string", "pattern": "^(?!-)[a-z-]+$"}, "pattern", '"a-b"', "1"),
        ({"type": "int"}, "type", "7", '"7"'),
        ({"type": "colour"}, "type", '"red"', "red"),
        ({"$ref": "#/$defs/missing"}, r"\$ref", "[1]", "x"),
        ({"$ref": "https://example.invalid/a.json"}, r"\$ref", "[1]", "x"),
        ({"type": "array", "uniqueItems": True, "maxItems": 2}, "uniqueItems", "[1, 2]", "[1, 2, 3]"),
        ({"type": "string", "format": "path"}, "format", '"/a"', "1"),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, "maximum", "5", "-5"),
        ({"type": "string", "minLength": 3, "maxLength": 1}, "minLength", '"a"', '"ab"'),
        ({"type": "string", "format": "date", "maxLength": 2}, "maxLength", '"2026-01-02"', '"a"'),
        ({"type": "object", "propertyNames": {"enum": [1, "a"]}, "not": {"const": 1}}, "not", '{"a": 1}', "{1: 1}"),
        ({"type": "string", "not": {"const": "a"}}, "not", '"b"', "1"),
    ],
)
def test_what_cannot_be_enforced_is_left_out_unless_the_tool_is_strict(schema, keyword, good, bad):
    matcher = tool(holding(schema))
    assert (allows(matcher, f'{{"x": {good}}}'), allows(matcher, f'{{"x": {bad}}}')) == (True, False)
    with pytest.raises(ForedraftError, match=f"the strict tool f has a {keyword} that"):
        tool(holding(schema), strict=True)


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=0, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Everything(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    tags: set[str]
    path: pathlib.Path
    id: pydantic.UUID4
    when: datetime.datetime
    wait: datetime.timedelta
    price: decimal.Decimal
    link: pydantic.HttpUrl
    pair: tuple[int, str]
    counts: dict[Colour, int]
    raw: bytes


EVERYTHING = Everything(
    pet=Dog(kind="dog", friend=Dog(kind="dog")),
    tags={"a"},
    path="/tmp/a",
    id=uuid.UUID(int=1, version=4),
    when="2026-01-02T03:04:05Z",
    wait=90,
    price="1.50",
    link="https://example.com/a?b=c",
    pair=(1, "a"),
    counts={Colour.RED: 1},
    raw=b"a",
).model_dump(mode="json")
# This is how zod and the servers of the Model Context Protocol write their schemas.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "mail": {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[\w.]+$"},
        "again": {"$ref": "#/properties/mail"},
        "maybe": {"anyOf": [{"not": {}}, {"type": "string"}]},
        "pair": {"type": "array", "items": [{"type": "string"}, {"type": "number"}], "minItems": 2, "maxItems": 2},
        "record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
        "count": {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 9007199254740991},
        "empty": {"type": "string", "nullable": True, "required": True},
        "both": {"allOf": [holding({"type": "integer"}), {"properties": {"y": {"type": "null"}}}]},
        "one": {"oneOf": [{"type": "string"}, {"maxLength": 3}]},
    },
    "additionalProperties": False,
}
ZOD_VALUE = {"mail": "a@b.cd", "again": "a@b.cd", "maybe": "a", "pair": ["a", 1], "record": {"a": 1}, "count": 1}
ZOD_VALUE |= {"empty": None, "both": {"x": 1, "y": None}, "one": "long"}


@pytest.mark.parametrize(
    ("schema", "value", "wrong"),
    [
        (Everything.model_json_schema(), EVERYTHING, [{"id": "1"}, {"pet": {"kind": "cat", "lives": 10}}]),
        (ZOD, ZOD_VALUE, [{"again": "nobody"}, {"count": 0}, {"pair": [1, 1]}, {"maybe": 1}]),
    ],
    ids=["pydantic", "zod"],
)
def test_the_schemas_that_libraries_write_are_taken_and_mostly_enforced(schema, value, wrong):
    answer = matcher_of(GrammarSpec(structure=vars(StructuredOutputsParams(json=schema, strict=False))))
    for matcher in (answer, tool(schema)):
        assert allows(matcher, json.dumps(value))
        assert [change for change in wrong if allows(matcher, json.dumps(value | change))] == []
    assert allows(
        tool(schema), json.dumps(dict(reversed(value.items())), indent=2).replace("/", "\\/").replace("Z", "")
    )


KEYS = st.text('aé/"\\', min_size=1, max_size=3)
LEAVES = st.one_of(
    st.tuples(st.just({"type": "string"}), st.text(max_size=5)),
    st.integers(-99, 99).map(lambda value: ({"type": "integer", "minimum": value - 3, "maximum": value}, value)),
    st.floats(1e-9, 1e9).map(lambda value: ({"type": "number", "minimum": 0}, float(f"{value:.3g}"))),
    st.sampled_from([True, None, "é/", 5]).map(lambda value: ({"enum": [value, "other"]}, value)),
)


def as_object(members):
    schema = {"type": "object", "properties": {key: each for key, (each, _) in members.items()}}
    closed = {"required": list(members)[::2], "additionalProperties": False}
    return schema | closed, {key: value for key, (_, value) in reversed(members.items())}


def containers(inner):
    return st.one_of(
        st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(as_object),
        inner.map(lambda pair: ({"type": "array", "items": pair[0], "minItems": 1, "maxItems": 2}, [pair[1]] * 2)),
        st.tuples(inner, inner).map(lambda pairs: ({"anyOf": [each for each, _ in pairs]}, pairs[1][1])),
    )


CALLS = st.dictionaries(KEYS, st.recursive(LEAVES, containers, max_leaves=5), min_size=1, max_size=3).map(as_object)


@settings(max_examples=80)
@given(CALLS, st.sampled_from([None, 1, 4, "\t"]), st.booleans())
def test_any_valid_call_is_allowed_and_any_walk_through_the_masks_is_valid(call, indent, escaped):
    (schema, value), chance = call, random.Random(0)
    matcher, written = tool(schema, strict=True), bytearray()
    assert allows(matcher, json.dumps(value, indent=indent, ensure_ascii=escaped))
    while not matcher.is_accepting():
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:256]
        closing = [byte for byte in b'"}],' if mask[byte]]
        written.append(chance.choice(closing if closing and chance.random() < 0.4 else np.flatnonzero(mask).tolist()))
        assert matcher.consume_token(written[-1]), matcher.get_error()
    jsonschema.validate(json.loads(written), schema)
