"""The formats of Qwen3.5, Gemma 4, LFM2 and gpt-oss: what the grammar allows, and what the parser makes of it."""

import json

import pytest

from foredraft import ForedraftError
from foredraft.text.harmony import reply_parser
from foredraft.text.reply_formats import GEMMA_TAGS, HARMONY_TAGS, TOOL_FORMATS, Function, ReplyLayout

PROPERTIES = {
    "text": {"type": "string"},
    "code": {"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]},
    "unit": {"enum": ["m", "ft"]},
    "count": {"type": "integer"},
    "on": {"type": "boolean"},
    "more": {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}},
}
PARAMETERS = {"properties": PROPERTIES, "required": ["text"], "$defs": {"code": {"type": "string", "maxLength": 4}}}
FUNCTIONS = [Function(name="note", parameters=PARAMETERS), Function(name="time")]
TEXT = 'if a < b:\n    print("it\'s {x}, True", y=\\1) é'
ARGUMENTS = {"on": True, "count": 3, "text": TEXT, "code": "1234", "unit": "ft", "more": {"tags": ["a", ""]}}
TAGS = {"gemma4": GEMMA_TAGS, "harmony": HARMONY_TAGS}
Q = '<|"|>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def layout(form, **fields):
    usual = {"functions": FUNCTIONS, "callable": FUNCTIONS, "parallel_calls": True, "thinking": "may"}
    tags = {"tags": TAGS[form]} if form in TAGS else {}
    return ReplyLayout(format=TOOL_FORMATS[form], **usual | tags | fields)


def parse(form, text, size):
    parser, texts, calls = reply_parser(layout(form)), {"reasoning": "", "content": ""}, []
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    for kind, more in [*(part for piece in pieces for part in parser.feed(piece)), *parser.finish()]:
        if kind == "call":
            calls.append([more, ""])
        elif kind == "arguments":
            calls[-1][1] += more
        else:
            texts[kind] += more
    return *texts.values(), [(name, json.loads(arguments)) for name, arguments in calls]


def xml(*members):
    elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in members)
    return f"<tool_call>\n<function=note>\n{elements}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "text", "reasoning", "content", "calls"),
    [
        (
            "qwen-xml",
            "<think>\nHm.\n</think>\n\nSo.\n\n" + xml(("text", "12"), ("on", "False"), ("code", "None")),
            *("Hm.", "So.", [("note", {"text": "12", "on": False, "code": None})]),
        ),
        ("qwen-xml", xml(("text", '"a"\n')), "", "", [("note", {"text": '"a"\n'})]),
        (
            "gemma4",
            f"<|channel>thought\nHm.\n<channel|><|tool_call>call:note{{count:1e2,text:{Q}a,b:c{Q}}}<tool_call|>",
            *("Hm.", "", [("note", {"count": 100, "text": "a,b:c"})]),
        ),
        ("gemma4", "<|channel>thought\n<channel|>No.", "", "No.", []),
        (
            "lfm",
            "<|tool_call_start|>[note(text='a\nb\\'\\u00e9\\d', more={\"tags\": ['x']}), time()]<|tool_call_end|>",
            *("", "", [("note", {"text": "a\nb'é\\d", "more": {"tags": ["x"]}}), ("time", {})]),
        ),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>No.", "Hm.", "No.", []),
        ("harmony", "<|channel|>final<|message|>No.", "", "No.", []),
        (
            "harmony",
            f"{ANALYSIS} to=functions.time<|channel|>commentary json<|message|>{{}}",
            "Hm.",
            "",
            [("time", {})],
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "a"}',
            *("", "So.", [("note", {"text": "a"})]),
        ),
    ],
)
def test_a_reply_as_the_family_writes_it(fits, form, text, reasoning, content, calls):
    assert fits(text, layout(form))
    assert [parse(form, text, size) for size in (1, 3, 1000)] == [(reasoning, content, calls)] * 3


@pytest.mark.parametrize("form", ["qwen-xml", "gemma4", "lfm", "harmony"])
def test_arguments_of_every_type_arrive_unchanged_and_are_held_to_the_schema(fits, form):
    write = TOOL_FORMATS[form].write
    calls = [("note", ARGUMENTS), ("time", {})][: 1 if form == "harmony" else 2]
    assert fits(write(calls), layout(form, must_call=True))
    assert parse(form, write(calls), 2) == ("", "", calls)
    changes = [{"unit": "km"}, {"count": "x"}, {"code": "123456"}, {"other": 1}, {"more": {"tags": [1]}}]
    wrong = [[("note", ARGUMENTS | change)] for change in changes] + [[("note", {"on": True})], [("other", {})]]
    assert [each for each in wrong if fits(write(each), layout(form))] == []
    assert not fits("No.", layout(form, must_call=True))


@pytest.mark.parametrize("form", ["qwen-xml", "gemma4", "lfm"])
def test_a_strict_tool_is_enforced_in_full_or_refused(fits, form):
    def strict(**string):
        parameters = {"properties": {"a": {"type": "string", **string}}, "additionalProperties": False}
        functions = [Function(name="f", parameters=parameters, strict=True)]
        return layout(form, functions=functions, callable=functions)

    written = [TOOL_FORMATS[form].write([("f", {"a": text})]) for text in ("x/12", "x/y")]
    assert [fits(each, strict(pattern=r"^x\/\d+$")) for each in written] == [True, False]
    with pytest.raises(ForedraftError, match="cannot be enforced in this model's format"):
        fits(written[0], strict(format="ipv4"))


@pytest.mark.parametrize("form", ["qwen-xml", "gemma4", "lfm"])
def test_a_tool_that_takes_any_keys(fits, form):
    functions = [Function(name="note", parameters={"type": "object"})]
    calls = [("note", {"a-b": {"c": [1.5, None]}, "d": "e"})]
    assert fits(text := TOOL_FORMATS[form].write(calls), layout(form, functions=functions, callable=functions))
    assert parse(form, text, 5)[2] == calls


def test_gpt_oss_gives_a_structured_answer_in_its_final_channel(fits):
    without_tools, structure = layout("harmony", functions=[], callable=[]), {"choice": ["Yes"]}
    assert fits(f"{ANALYSIS}<|channel|>final<|message|>Yes", without_tools, structure)
    assert not fits(f"{ANALYSIS}<|channel|>final<|message|>No", without_tools, structure)
