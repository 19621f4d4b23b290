"""Tools and reasoning: the grammar of a reply, its parser, and both behind the server."""

import json

import pytest
from serving import HELLO, serving
from tiny import CHAT_TEMPLATE, EOS_TOKEN_ID, VOCAB_SIZE, save_tiny_model
from transformers import AutoTokenizer

from foredraft import LLM
from foredraft.text.reply_formats import TOOL_FORMATS, Function, ReplyLayout
from foredraft.text.reply_parser import ReplyParser

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CITY = {"properties": {"city": {"$ref": "#/$defs/c"}}, "required": ["city"], "additionalProperties": False}
WEATHER = {"name": "weather", "parameters": CITY | {"$defs": {"c": {"enum": ["Oslo", 'a "}" \\ é']}}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "time"})]
FUNCTIONS = [Function(**tool["function"]) for tool in TOOLS]

OSLO, AWKWARD = '{"city": "Oslo"}', '{"city": "a \\"}\\" \\\\ é"}'
CALL = '<tool_call>\n{"name": "weather", "arguments": ' + AWKWARD + "}\n</tool_call>"
TIME = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
LLAMA_CALL = '{"name": "weather", "parameters": ' + OSLO + "}"
GRANITE_CALL = '<|tool_call|>[{"name": "weather", "arguments": ' + AWKWARD + "}]"
GRANITE_CALLS = GRANITE_CALL[:-1] + ', {"name": "time", "arguments": {}}]'
NAME_LAST = '<tool_call>{"arguments":' + OSLO + ',"name":"weather"} </tool_call>'
LLAMA_CALLS = [
    '{"type": "function", "name": "weather", "parameters": ' + OSLO + "}",
    '{"name":"weather","arguments":' + OSLO + "}",
    '{\n    "name": "weather",\n    "parameters": ' + OSLO + "\n}",
]
MISTRAL_CALLS = f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{OSLO}[TOOL_CALLS]time[ARGS]{{}}"
MISTRAL_LIST = '[TOOL_CALLS] [{"name": "weather", "arguments": ' + OSLO + ', "id": "a1b2c3d4e"}]'
THOUGHT = "<think>\nHm, <b>.\n</think>\n\n"


def layout(form="hermes", **fields):
    usual = {"functions": FUNCTIONS, "callable": FUNCTIONS, "parallel_calls": True}
    return ReplyLayout(format=TOOL_FORMATS[form], **usual | fields)


@pytest.mark.parametrize(
    ("layout", "good", "bad"),
    [
        (
            layout(),
            ["", "No <need>.", CALL, f"Let me see.\n{CALL}\n{TIME}", f"{CALL}\n", NAME_LAST],
            [CALL.replace("weather", "other"), CALL.replace("é", "e"), CALL[:-12], CALL + "and"],
        ),
        (layout(must_call=True), [CALL, f"{TIME}\n{CALL}"], ["", "No.", f"So {CALL}"]),
        (layout(must_call=True, callable=FUNCTIONS[1:], parallel_calls=False), [TIME], [CALL, f"{TIME}\n{TIME}"]),
        (layout(callable=[]), ["No.", "No `<tool_call>`."], [CALL, f"So {CALL}", "<tool_call>", "So.\n<tool_call>"]),
        (
            layout(thinking="may"),
            ["No.", THOUGHT + "No.", THOUGHT + CALL, f"{THOUGHT}So {CALL}"],
            [f"<think>{CALL.replace('weather', 'other')}"],
        ),
        (
            layout(thinking="may", must_call=True),
            [CALL, THOUGHT + CALL, THOUGHT[:-1] + CALL],
            [THOUGHT, THOUGHT + "No."],
        ),
        (layout(thinking="begun", must_call=True), [THOUGHT[7:] + CALL, CALL], ["Hm", "Hm</think>"]),
        (layout("llama3"), [LLAMA_CALL, '{"name": "Bob"}', f"So {LLAMA_CALL}"], [LLAMA_CALL.replace("Oslo", "Rome")]),
        (layout("llama3", must_call=True), [LLAMA_CALL], ["No.", LLAMA_CALL * 2]),
        (layout("granite"), ["No.", GRANITE_CALL, f"So {GRANITE_CALLS}"], [GRANITE_CALL[:-1], GRANITE_CALL * 2]),
        (layout("granite", must_call=True, parallel_calls=False), [GRANITE_CALL], ["No.", GRANITE_CALLS]),
        (layout("llama3", callable=[]), ["No."], [LLAMA_CALL]),
        (layout("llama3"), LLAMA_CALLS, [each.replace("Oslo", "Rome") for each in LLAMA_CALLS]),
        (layout("mistral"), ["No.", MISTRAL_CALLS, f"So{MISTRAL_CALLS}"], [MISTRAL_CALLS.replace("time", "other")]),
        (layout("mistral-json", must_call=True), [MISTRAL_LIST], ["No.", MISTRAL_LIST[:-1]]),
    ],
)
def test_the_grammar_enforces_the_tool_choice(fits, layout, good, bad):
    assert [text for text in good if not fits(text, layout)] == []
    assert [text for text in bad if fits(text, layout)] == []


@pytest.mark.parametrize(
    "structure",
    [{"json": WEATHER["parameters"]}, {"choice": [OSLO]}, {"regex": r'\{"city": "\w+"\}'}, {"json_object": True}],
)
def test_a_structure_binds_from_the_end_of_the_reasoning(fits, structure):
    thinking = layout(thinking="may", functions=[], callable=[])
    assert fits(OSLO, thinking, structure)
    assert fits(THOUGHT + OSLO, thinking, structure)
    assert not fits(f"{THOUGHT}```{OSLO}", thinking, structure)
    assert [fits(text, layout(), structure) for text in (OSLO, CALL, "No.")] == [True, True, False]


@pytest.mark.parametrize("size", [1, 2, 4, 7, 1000])
@pytest.mark.parametrize(
    ("layout", "text", "parts"),
    [
        (layout(), " A <tool> <tool_call \n", [("content", " A <tool> <tool_call \n")]),
        (
            layout(),
            f"So {NAME_LAST} {TIME}\n",
            [("content", "So"), ("weather", OSLO), ("time", "{}")],
        ),
        (layout(), f"So {CALL[:20]}", [("content", "So")]),
        (layout("mistral"), f"So{MISTRAL_CALLS}", [("content", "So"), ("weather", OSLO), ("time", "{}")]),
        (layout("mistral-json"), MISTRAL_LIST, [("weather", OSLO)]),
        *((layout("llama3"), each, [("weather", OSLO)]) for each in LLAMA_CALLS),
        (layout(), f"So \n{CALL}\n{TIME}", [("content", "So"), ("weather", AWKWARD), ("time", "{}")]),
        (layout(), CALL[:51], [("weather", '{"city')]),
        (layout(thinking="may"), f"\n{THOUGHT}A b ", [("reasoning", "Hm, <b>."), ("content", "A b ")]),
        (layout(thinking="may"), "<think>a</think>\n</think>\nb", [("reasoning", "a"), ("content", "b")]),
        (layout(thinking="may"), "<thin", [("content", "<thin")]),
        (layout(thinking="may"), "A <think>b</think>", [("content", "A <think>b</think>")]),
        (layout(thinking="begun"), f"\nHm {TIME}</think>{TIME}", [("reasoning", "Hm"), *[("time", "{}")] * 2]),
        (layout(thinking="begun"), "Cut </thi", [("reasoning", "Cut </thi")]),
        (layout("granite"), f"So{GRANITE_CALLS}", [("content", "So"), ("weather", AWKWARD), ("time", "{}")]),
        (layout("llama3"), LLAMA_CALL, [("weather", OSLO)]),
        (layout("llama3"), f"So {LLAMA_CALL}", [("content", f"So {LLAMA_CALL}")]),
        (layout("llama3"), '{"name": "Bob"}', [("content", '{"name": "Bob"}')]),
    ],
)
def test_a_reply_parses_alike_in_pieces_of_any_size(layout, text, parts, size):
    parser, joined = ReplyParser(layout), []
    pieces = [part for start in range(0, len(text), size) for part in parser.feed(text[start : start + size])]
    for kind, more in [*pieces, *parser.finish()]:
        if kind == "call":
            joined.append((more, ""))
        elif joined and kind in ("arguments", joined[-1][0]):
            joined[-1] = (joined[-1][0], joined[-1][1] + more)
        else:
            joined.append((kind, more))
    assert joined == parts


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its markers are special tokens, and its template opens the reasoning unless told not to."""
    folder = save_tiny_model(
        tmp_path_factory.mktemp("thinker"), vocab_size=VOCAB_SIZE + 4, max_position_embeddings=2048
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE + "<think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}"
    tokenizer.save_pretrained(folder)
    with serving(LLM(folder, method="tree", draft=folder, draft_tokens=4)) as served:
        yield served


# A random model would spend its tokens on all the white space and the ids that a call may have.
BRIEF = {str(byte): -30 for byte in b" \t\r\ni"}
SOON_DONE = {"logit_bias": BRIEF | {str(VOCAB_SIZE + 1): 5, str(EOS_TOKEN_ID): 30}, "max_tokens": 600}
VALID = {("weather", OSLO), ("weather", AWKWARD), ("time", "{}")}
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize("seed", range(4))
def test_calls_and_reasoning_reach_the_client_streamed_or_not(thinker, seed):
    fields = {"tools": TOOLS, "tool_choice": "required", "seed": seed, **SOON_DONE}
    [choice] = thinker.chat(**fields).choices
    with thinker.client.chat.completions.stream(model="tiny", messages=HELLO, **fields) as stream:
        [streamed] = stream.get_final_completion().choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert calls == [(call.function.name, call.function.arguments) for call in streamed.message.tool_calls]
    assert {(name, json.dumps(json.loads(text), ensure_ascii=False)) for name, text in calls} <= VALID
    assert (choice.finish_reason, streamed.finish_reason, choice.message.content) == ("tool_calls", "tool_calls", None)
    assert getattr(choice.message, "reasoning", None) == getattr(streamed.message, "reasoning_content", None)
    assert choice.speculation["tokens_per_step"] > 2


def test_a_named_tool_is_called_once_and_none_forbids_a_call(thinker):
    named = thinker.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}}, extra=NO_THOUGHT)
    assert [call.function.name for call in named.choices[0].message.tool_calls] == ["time"]
    eager = {"tools": TOOLS, "logit_bias": BRIEF | {str(VOCAB_SIZE + 2): 100}, "max_tokens": 90, "extra": NO_THOUGHT}
    single = thinker.chat(**eager, tool_choice="required", parallel_tool_calls=False, seed=0)
    assert len(single.choices[0].message.tool_calls) == 1
    unable = thinker.chat(**eager, tool_choice="none", seed=0).choices[0].message
    assert unable.tool_calls is None
    assert not unable.content.startswith("<tool_call>")


def test_a_schema_waits_for_the_reasoning(thinker):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": WEATHER["parameters"] | {"type": "object"}}}
    messages = [choice.message for choice in thinker.chat(response_format=form, seed=1, n=4, **SOON_DONE).choices]
    assert all(json.loads(message.content).keys() == {"city"} for message in messages)
    assert any(getattr(message, "reasoning", "") for message in messages)
