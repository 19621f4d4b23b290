"""Each family's way of writing a reply, with its habits: what the grammar allows, and what the parser makes of it."""

import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft.text.reply_formats import (
    GEMMA_TAGS,
    GLIMMER_TAGS,
    HARMONY_TAGS,
    TOOL_FORMATS,
    Function,
    ReplyLayout,
)
from foredraft.text.reply_parser import ReplyParser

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
WITH_ANY_KEYS = Function(name="note", parameters={"properties": PROPERTIES, "additionalProperties": {"type": "string"}})
ANY_KEYS = {"functions": [WITH_ANY_KEYS], "callable": [WITH_ANY_KEYS]}
TAGS = {"gemma4": GEMMA_TAGS, "harmony": HARMONY_TAGS, "muse-glimmer": GLIMMER_TAGS}
Q = '<|"|>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TO_SELF = " to=self<|message|>Hm.<|eom|><|start|>assistant"
TIME = [("time", {})]
XML_TIME, GEMMA_TIME, GLIMMER_TIME = (TOOL_FORMATS[form].write(TIME) for form in ("qwen-xml", "gemma4", "muse-glimmer"))
BARE_TIME = "<function=time>\n</function>"
ATEM_TIME = GLIMMER_TIME.partition("<|message|>")[2]


def layout(form, **fields):
    usual = {"functions": FUNCTIONS, "callable": FUNCTIONS, "parallel_calls": True, "thinking": "may"}
    tags = {"tags": TAGS[form]} if form in TAGS else {}
    return ReplyLayout(format=TOOL_FORMATS[form], **usual | tags | fields)


def parse(form, text, size, **fields):
    parser, texts, calls = ReplyParser(layout(form, **fields)), {"reasoning": "", "content": ""}, []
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
        ("qwen-xml", f"<think>Hm.\n{XML_TIME}", "Hm.", "", TIME),
        ("qwen-xml", f"<think>Hm.\n{XML_TIME}\n</think>\n\n", "Hm.", "", TIME),
        ("qwen-xml", f"<think>\n<think>\nHm.</think>{XML_TIME}", "Hm.", "", TIME),
        ("qwen-xml", f"So.\n{BARE_TIME}", "", "So.", TIME),
        ("qwen-xml", f"{BARE_TIME}\n</tool_call>\n<tool_call>\n{BARE_TIME}\n{BARE_TIME}", "", "", TIME * 3),
        ("qwen-xml", "<function=note><parameter=text>a</parameter></function>", "", "", [("note", {"text": "a"})]),
        ("qwen-xml", "Write <function=other>.", "", "Write <function=other>.", []),
        ("hermes", '<think>Hm.<tool_call>\n\n{"name": "time", "arguments": {}}</tool_call></think>', "Hm.", "", TIME),
        ("mistral", "[TOOL_CALLS] time[ARGS]{}", "", "", TIME),
        ("lfm", "<|tool_call_start|>time()<|tool_call_end|>", "", "", TIME),
        ("gemma4", f"<|channel>thought\nHm.{GEMMA_TIME}", "Hm.", "", TIME),
        ("gemma4", "<|channel><|channel>thought\nHm.<channel|>No.<channel|>", "Hm.", "No.", []),
        ("gemma4", f"So.<|channel>thought\nHm.<channel|>{GEMMA_TIME}", "Hm.", "So.", TIME),
        ("gemma4", f"So.<channel|>{GEMMA_TIME}", "", "So.", TIME),
        ("gemma4", f"<|tool_call>call:note{{{Q}text{Q}: {Q}a{Q}}}<tool_call|>", "", "", [("note", {"text": "a"})]),
        ("harmony", f"{ANALYSIS}<|channel|>analysis to=functions.time code<|message|>{{}}", "Hm.", "", TIME),
        ("harmony", " to=functions.time<|channel|>analysis<|constrain|>json<|message|>{}", "", "", TIME),
        ("harmony", f"{ANALYSIS * 2}<|channel|>final <|constrain|>JSON<|message|>No.<|end|>", "Hm.Hm.", "No.", []),
        ("harmony", f"<|channel|>commentary to=assistant{ANALYSIS}<|channel|>final<|message|>No.", "Hm.", "No.", []),
        ("muse-glimmer", f"{TO_SELF} to=user<|message|>No.", "Hm.", "No.", []),
        ("muse-glimmer", f"<|message|>So.<|eom|><|start|>assistant{GLIMMER_TIME}", "", "So.", TIME),
        ("muse-glimmer", f"{TO_SELF} to=time.time<|message|>{ATEM_TIME}", "Hm.", "", TIME),
        ("muse-glimmer", f"{TO_SELF} to=user<|message|>{ATEM_TIME}", "Hm.", "", TIME),
    ],
)
def test_a_reply_as_the_family_writes_it(fits, form, text, reasoning, content, calls):
    assert fits(text, layout(form))
    assert [parse(form, text, size) for size in (1, 3, 1000)] == [(reasoning, content, calls)] * 3


@pytest.mark.parametrize("form", ["qwen-xml", "gemma4", "harmony"])
def test_a_thought_is_reasoning_although_reasoning_is_off(fits, form):
    own = layout(form, thinking="never")
    text = ANALYSIS + "<|channel|>final<|message|>" if form == "harmony" else "\nHm.".join(own.tags)
    assert fits(text + "No.", own)
    assert parse(form, text + "No.", 2, thinking="never") == ("Hm.", "No.", [])


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_an_answer_that_mentions_a_marker_is_kept_whole(fits, form):
    header = {"harmony": "<|channel|>final<|message|>", "muse-glimmer": " to=user<|message|>"}.get(form, "")
    answers = [each.format(marker) for marker in layout(form).markers() for each in ("Use `{}`.", "A {} b\n\nc")]
    answers += [f"{marker} opens it, as {marker}" for marker in [TOOL_FORMATS[form].opener] if marker]
    for answer in answers:
        assert fits(header + answer, layout(form, **ANY_KEYS)), answer
        assert parse(form, header + answer, 1) == ("", answer, [])


PIECES = [*"ab \n\t\\'\"<>{}[](),:=é😀\U000e0001", "1", "1.5", "true", "None", "NaN", "\\n", "call:", "<function=note>"]
TAGS_IN_CALLS = ["<parameter=text>", "</parameter>", "</function>", "</atem:parameter>", "</atem:invoke>"]
KEYS = st.sampled_from(["-A", "a b", "a.b", "$ref", "é", "True"])
# These syntaxes have no escapes, so nothing tells such a text from the end of its string.
AMBIGUOUS = {
    "qwen-xml": r"</parameter>\s*(<parameter=|</function>)",
    "muse-glimmer": r"</atem:parameter>\s*</atem:invoke>",
    "gemma4": re.escape(Q),
}


@pytest.mark.slow_unless(fits=["special"])
@pytest.mark.parametrize("form", TOOL_FORMATS)
@settings(max_examples=30)
@given(data=st.data(), key=KEYS, size=st.integers(1, 9))
def test_no_value_is_cut_or_changed_by_what_it_holds(fits, form, data, key, size):
    pieces = st.sampled_from(PIECES) | st.sampled_from([*layout(form).markers(), *TAGS_IN_CALLS])
    text, tag, other = values = ["".join(data.draw(st.lists(pieces, max_size=5))) for _ in range(3)]
    assume(form not in AMBIGUOUS or not re.search(AMBIGUOUS[form], "|".join(values)))
    calls = [("note", {"text": text, "more": {"tags": [tag]}, key: other})]
    assert fits(written := TOOL_FORMATS[form].write(calls), layout(form, **ANY_KEYS))
    assert parse(form, written, size, **ANY_KEYS) == ("", "", calls)


def test_a_gemma_string_may_spell_its_quote():
    calls = [("note", {"text": f"{Q}a{Q} b{Q}"})]
    assert parse("gemma4", TOOL_FORMATS["gemma4"].write(calls), 1)[2] == calls


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, " 1", " 1"),
        ({"type": ["string", "integer"]}, "1", 1),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "array"}, '[True, "None </parameter></function>"]', [True, "None </parameter></function>"]),
        ({}, "[NaN]", "[NaN]"),
    ],
)
def test_an_unmarked_value_has_a_type_that_its_schema_allows(schema, text, value):
    functions = [Function(name="note", parameters={"properties": {"a": schema}})]
    assert parse("qwen-xml", xml(("a", text)), 3, callable=functions)[2] == [("note", {"a": value})]


@pytest.mark.parametrize("form", ["qwen-xml", "gemma4", "lfm", "harmony", "muse-glimmer"])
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


@pytest.mark.parametrize("form", ["hermes", "mistral"])
def test_any_of_a_thousand_functions_can_be_called(fits, form):
    functions = [Function(name=f"tool_{number}") for number in range(1024)]
    assert fits(TOOL_FORMATS[form].write([("tool_999", {})]), layout(form, functions=functions, callable=functions))
