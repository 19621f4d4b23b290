"""However a reply is cut into pieces, every protocol gives the same reasoning, content and calls, streamed or whole."""

import itertools
import json
import re
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from serving import HELLO

from foredraft import Piece, Result, SamplingParams, Stats
from foredraft.server.protocols.bodies import ChatBody
from foredraft.server.protocols.completions import CompletionWriter
from foredraft.server.protocols.messages import MessagesWriter
from foredraft.server.protocols.responses import ResponsesBody, ResponsesWriter
from foredraft.server.protocols.writer import Reply, Sample
from foredraft.text.markers import StopScope
from foredraft.text.reply_formats import GEMMA_TAGS, TOOL_FORMATS, Function, ReplyLayout
from foredraft.text.reply_parser import ReplyParser

FUNCTIONS = [Function(name="get"), Function(name="get.all")]
FRAGMENTS = ["a", "é", " ", "\n", "<", "[", "{", "}", '"', "\\", "<tool", "</thi", "[TOOL", "<|tool"]
MARKERS = ["<think>", "</think>", *GEMMA_TAGS, "<function=get>", "</function>", "analysis", " to=self", "call:get{}"]
MARKERS += [marker for form in TOOL_FORMATS.values() for marker in form.markers]
PROSE = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join).map(str.strip)
ANYTHING = st.lists(
    st.sampled_from([*FRAGMENTS, *MARKERS, '{"name": "get", "arguments": ', '"name": "get"}', ","])
).map("".join)
CALLS = st.lists(
    st.tuples(st.sampled_from(["get", "get.all"]), st.dictionaries(PROSE, ANYTHING | st.just({"a": [{}]}), max_size=2)),
    max_size=3,
)
CUTS = st.sets(st.integers(0, 300))


def layout_of(form, thinking):
    own = GEMMA_TAGS if form == "gemma4" else TOOL_FORMATS[form].channels
    tags = {"tags": own} if own else {}
    return ReplyLayout(format=TOOL_FORMATS[form], thinking=thinking, functions=FUNCTIONS, callable=FUNCTIONS, **tags)


def as_written(layout, reasoning, content, calls):
    opener, closer = ("", layout.tags.closer) if layout.thinking == "begun" else layout.tags
    parts = ["" if layout.thinking == "never" else f"{opener}\n{reasoning}\n{closer}"]
    if layout.format.channels:
        header = " to=user" if layout.format.opener else f"<|channel|>{'commentary' if calls else 'final'}"
        parts.append(content and f"{header}<|message|>{content}{closer}")
        return "<|start|>assistant".join(filter(None, [*parts, layout.format.write(calls)]))
    gap = "\n\n" if layout.thinking == "may" else ""
    return f"{parts[0]}{gap}{content}{layout.format.write(calls) if calls else ''}"


def can_be_written(arguments, syntax):
    """Only JSON has escapes for any key, and for the markers themselves."""
    return syntax == "json" or all(key == "a" and "<" not in str(value) for key, value in arguments.items())


def pieces_of(text, cuts):
    ends = sorted({0, len(text), *(cut for cut in cuts if cut < len(text))})
    return [text[start:end] for start, end in itertools.pairwise(ends)]


def write(make_writer, layout, pieces):
    """Returns the whole reply, and the events of a stream."""
    result = Result(
        index=0, text="".join(pieces), token_ids=[], finish_reason="stop", logprobs=None, exact=True, stats=Stats()
    )
    sample = Sample(request=SimpleNamespace(params=SamplingParams()), method="plain")
    tokenizer = SimpleNamespace(encode_fragment=list)
    reply = Reply(model="m", tokenizer=tokenizer, samples=[sample], prompt_tokens=1, layout=layout)
    writer = make_writer(reply)
    stream = writer.opening() + b"".join(
        writer.events(0, Piece(index=0, text=text, token_ids=[], from_draft=False)) for text in pieces
    )
    reply.results[0] = result
    stream += (
        writer.events(0, Piece(index=0, text="", token_ids=[], from_draft=False, result=result)) + writer.closing()
    )
    return make_writer(reply).whole(), list(map(json.loads, re.findall(rb"(?m)^data: (\{.*)", stream)))


def joined(parts):
    """Turns (kind, text) pairs, in which a call's kind is its name, into reasoning, content and calls."""
    texts, calls = {"reasoning": "", "content": ""}, []
    for kind, text in parts:
        if kind in texts:
            texts[kind] += text
        elif kind:
            calls.append([kind, text])
        else:
            calls[-1][1] += text
    return texts["reasoning"], texts["content"], [(name, json.loads(arguments)) for name, arguments in calls]


def chat_parts(message):
    yield from ((kind, message.get(kind) or "") for kind in ("reasoning", "content"))
    yield from ((call["function"].get("name"), call["function"]["arguments"]) for call in message.get("tool_calls", ()))


def response_parts(item):
    if item["type"] == "function_call":
        yield item["name"], item["arguments"]
    else:
        yield from (("content" if item["type"] == "message" else "reasoning", part["text"]) for part in item["content"])


def response_events(event):
    kinds = {"reasoning_text": "reasoning", "output_text": "content", "function_call_arguments": None}
    if event["type"] == "response.output_item.added":
        yield from response_parts(event["item"])
    elif "delta" in event:
        yield kinds[event["type"].split(".")[1]], event["delta"]


def message_parts(block, *, whole):
    yield from (
        (kind, block[key])
        for kind, key in (("reasoning", "thinking"), ("content", "text"), (None, "partial_json"))
        if key in block
    )
    if "name" in block:
        yield block["name"], json.dumps(block["input"]) if whole else ""


@settings(max_examples=300)
@given(st.sampled_from(list(TOOL_FORMATS)), st.sampled_from(["never", "may", "begun"]), PROSE, PROSE, CALLS, CUTS)
def test_every_protocol_gives_the_reply_that_was_written(form, thinking, reasoning, content, calls, cuts):
    layout = layout_of(form, thinking)
    reasoning = "" if thinking == "never" else reasoning
    calls = [call for call in calls if can_be_written(call[1], layout.format.syntax)]
    if not layout.format.opener:
        content, calls = "" if calls and not layout.format.channels else content, calls[:1]
    pieces = pieces_of(as_written(layout, reasoning, content, calls), cuts)

    whole, events = write(lambda reply: CompletionWriter(ChatBody(messages=HELLO), reply), layout, pieces)
    views = [
        chat_parts(whole["choices"][0]["message"]),
        [part for each in events for part in chat_parts(each["choices"][0]["delta"])],
    ]
    body = ResponsesBody(input="a", tools=[{"type": "function", "name": each.name} for each in FUNCTIONS])
    whole, events = write(lambda reply: ResponsesWriter(body, reply), layout, pieces)
    views += [
        [part for item in each["output"] for part in response_parts(item)] for each in (whole, events[-1]["response"])
    ]
    views.append([part for each in events for part in response_events(each)])
    whole, events = write(MessagesWriter, layout, pieces)
    views.append([part for block in whole["content"] for part in message_parts(block, whole=True)])
    views.append(
        [
            part
            for each in events
            for part in message_parts(each.get("content_block") or each.get("delta", {}), whole=False)
        ]
    )
    assert list(map(joined, views)) == [(reasoning, content, calls)] * 7


@settings(max_examples=300)
@given(st.sampled_from(list(TOOL_FORMATS)), st.sampled_from(["never", "may", "begun"]), ANYTHING, CUTS)
def test_any_text_at_all_parses_alike_in_any_pieces(form, thinking, text, cuts):
    def parse(pieces):
        parser = ReplyParser(layout_of(form, thinking))
        parts = [*(part for piece in pieces for part in parser.feed(piece)), *parser.finish()]
        return [(kind, each) for kind, more in parts for each in ([more] if kind == "call" else more)]

    assert parse(pieces_of(text, cuts)) == parse([text])


@settings(max_examples=300)
@given(
    st.sampled_from(list(TOOL_FORMATS)),
    st.sampled_from(["never", "may", "begun"]),
    ANYTHING,
    CUTS,
    st.sampled_from("a\né"),
)
def test_a_stop_string_is_found_in_the_same_place_in_any_pieces(form, thinking, text, cuts, stop):
    def place(pieces):
        scope, held, done = StopScope.of(layout_of(form, thinking), [stop]), "", 0
        for piece in pieces:
            scope, length, found = scope.read(held := held + piece, [stop], 0)
            held, done = held[length:], done + length
            if found:
                return done

    assert place(pieces_of(text, cuts)) == place([text])
