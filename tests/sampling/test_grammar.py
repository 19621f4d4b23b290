import json

import numpy as np
import pytest
from vocabularies import byte_level, sentencepiece

from foredraft import ForedraftError, StructuredOutputsParams
from foredraft.sampling.structured.compiler import Grammars
from foredraft.sampling.structured.spec import GrammarSpec

ENDS = {256, 257}
PADDED_SIZE = 300
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return byte_level(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, PADDED_SIZE, ENDS)


def spec(**form):
    return GrammarSpec(structure=vars(StructuredOutputsParams(**form)))


def allowed_after(grammars, prefix, **form):
    grammar = grammars.start(spec(**form))
    for token_id in prefix:
        grammar = grammar.after(token_id)
    return set(np.flatnonzero(grammar.allowed()).tolist())


@pytest.mark.parametrize(
    ("form", "prefix", "expected"),
    [
        ({"regex": "[ab]+"}, "", {*b"ab"}),
        ({"regex": "[ab]+"}, "a", {*b"ab", *ENDS}),
        ({"regex": "a/b"}, "a/b", ENDS),
        ({"choice": ["yes", "no", '"🙂"']}, "", {*b'yn"'}),
        ({"choice": ["yes", "no", '"🙂"']}, '"🙂"', ENDS),
        ({"grammar": 'start: "(" start? ")"'}, "(()", {*b")"}),
        ({"grammar": 'root ::= "a" [0-2]'}, "a", {*b"012"}),
        ({"json_object": True}, "", {*b"{"}),
        ({"json_object": True}, "{", {*b'"}'}),
        ({"json": json.dumps(SCHEMA)}, '{"', {*b"n"}),
    ],
)
def test_what_may_come_next(grammars, form, prefix, expected):
    assert allowed_after(grammars, prefix.encode(), **form) == expected


def test_an_empty_schema_allows_any_value(grammars):
    assert allowed_after(grammars, b"", json={}) >= {*b'1["{'}


@pytest.mark.parametrize("seed", range(5))
def test_any_walk_through_the_masks_fits_the_schema(grammars, seed):
    grammar, random, ids = grammars.start(spec(json=SCHEMA)), np.random.default_rng(seed), []
    while not ENDS.intersection(ids):
        ids.append(int(random.choice(np.flatnonzero(grammar.allowed()))))
        grammar = grammar.after(ids[-1])
    person = json.loads(bytes(ids[:-1]))
    assert len(person["name"]) <= 5
    assert 0 <= person["age"] <= 99


@pytest.mark.parametrize("vocab_size", [258, PADDED_SIZE])
def test_a_mask_fits_the_head_and_leaves_out_its_padding(tmp_path, vocab_size):
    tokenizer = byte_level(tmp_path, added=["<extra>"])
    mask = Grammars(tokenizer, vocab_size, ENDS).start(spec(regex="(?s).*")).allowed()
    assert (mask.shape, mask.dtype) == ((vocab_size,), np.bool_)
    assert mask[:128].all()
    assert not mask[tokenizer.size :].any()


def test_sentencepiece_tokens_are_read_with_their_spaces(tmp_path):
    grammars = Grammars(sentencepiece(tmp_path), 262, {261})
    assert allowed_after(grammars, [258], regex="b( a|a)") == {*b" a", 256, 257, 259}


@pytest.mark.parametrize(
    "form",
    [
        {"regex": "("},
        {"regex": r"[^\s\S]"},
        {"json": {"type": "colour"}},
        {"json": {"type": "integer", "minimum": 3, "maximum": 1}},
        {"json": {"$ref": "#/missing"}},
        {"grammar": "start: missing"},
        {"grammar": "not a grammar"},
    ],
)
def test_a_bad_form_is_one_line_at_the_start(grammars, form):
    with pytest.raises(ForedraftError, match=r"\Athe structured output cannot be followed [^\n]*\Z"):
        grammars.start(spec(**form))


def test_a_model_that_cannot_end_is_refused(tokenizer):
    with pytest.raises(ForedraftError, match="end-of-text"):
        Grammars(tokenizer, PADDED_SIZE, ()).start(spec(regex="a"))
