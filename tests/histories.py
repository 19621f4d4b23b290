"""Histories as agents send them, and what must hold of each one's prompt under any chat template."""

import itertools
import json
import random
import re

from transformers import AutoTokenizer
from vocabularies import byte_level

# How a prompt ends when it is the model's turn.
CHATML = r"<\|im_start\|>assistant\n?(<think>\s*(</think>\s*)?)?"
GEMMA3 = r"<start_of_turn>model\n"
GEMMA4 = r"<\|turn>model\n((?!<turn\|>).)*(?<!<\|tool_response>)(?<!<tool_call\|>)"
GRANITE = r"<\|start_of_role\|>assistant<\|end_of_role\|>"
HARMONY = r"<\|start\|>assistant"
LLAMA3 = r"assistant<\|end_header_id\|>\n\n"
MISTRAL = r"\[/INST\]|\[/TOOL_RESULTS\]"
PHI3 = r"<\|assistant\|>\n"

_TEXT = r"w\d+w(?: [^ \\]+ w\d+w)?|9\d{6}"
# Templates cut at some of these, or refuse them.
_MARKERS = ["</think>", "<think>", "<channel|>", "<|channel>", "<|channel|>final<|message|>", "[/THINK]", "<|im_end|>"]
_SCHEMAS = [
    {"type": "string", "description": "Where."},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": ["string", "null"], "default": None, "description": None},
    {"oneOf": [{"type": "string"}, {"type": "number", "default": 2}], "default": 1.5},
    {"anyOf": [{"$ref": "#/$defs/a"}, {"const": 1}]},
    {"type": "array"},
    {"type": "array", "items": [{"type": "string"}, True]},
    {"type": "array", "items": {"type": "object", "properties": {"items": {}, "type": True}, "required": True}},
    {"type": "object", "additionalProperties": False, "required": None},
    {"type": "object", "properties": [], "description": ["Where."]},
    {"enum": [None, True], "default": True},
    {},
    True,
]


class Agent:
    """Makes up a history. Each piece of text has a word of its own, so that its loss shows."""

    def __init__(self, seed):
        self._random, self._numbers = random.Random(seed), itertools.count()
        self.spells_markers = self._random.random() < 0.25
        self.tools = [self._tool() for _ in range(self._random.choice([0, 0, 1, 3]))] or None
        self.messages = self._history()
        self.variables = self._random.choice([{}, {"enable_thinking": True}, {"enable_thinking": False}])

    def _text(self):
        between = (
            self._random.choice(_MARKERS) if self.spells_markers else self._random.choice(["é", "<b>", "[1]", "&"])
        )
        return f"w{next(self._numbers)}w {between} w{next(self._numbers)}w"

    def _tool(self):
        choice = self._random.choice
        properties = {name: choice(_SCHEMAS) for name in self._random.sample(["a", "items", "description"], 2)}
        parameters = choice([None, {}, {"type": "object"}, *[{"type": "object", "properties": properties}] * 4])
        fields = {"description": choice([None, "", self._text(), self._text()]), "parameters": parameters}
        given = {key: value for key, value in fields.items() if value is not None or choice([True, False])}
        return {"type": "function", "function": {"name": f"w{next(self._numbers)}w", **given}}

    def _call(self):
        whole = {"path": self._text(), "items": [1.5, None, {"deep": self._text()}], "on": True}
        odd = [
            f'{{"path": "{self._text()}',
            json.dumps([self._text()]),
            json.dumps(self._text()),
            "[]",
            "null",
            "",
            str(9_000_000 + next(self._numbers)),
        ]
        arguments = self._random.choice(odd) if self._random.random() < 0.25 else json.dumps(whole, ensure_ascii=False)
        call_id = f"call{next(self._numbers):0{self._random.choice([5, 5, 20])}}"
        return {
            "id": call_id,
            "type": "function",
            "function": {"name": f"w{next(self._numbers)}w", "arguments": arguments},
        }

    def _said(self, role):
        return {"role": role, "content": self._text()}

    def _reply(self, calls):
        message = {
            "role": "assistant",
            "content": self._random.choice(["", None, self._text()]) if calls else self._text(),
        }
        reasoning = {"reasoning_content": self._text()} if self._random.random() < 0.3 else {}
        return message | reasoning | ({"tool_calls": calls} if calls else {})

    def _history(self):
        choice, chance = self._random.choice, self._random.random
        messages = []
        for _ in range(choice([1, 1, 2, 3])):
            messages.append(self._said("user"))
            for _ in range(choice([0, 0, 1, 1, 2])):
                calls = [self._call() for _ in range(choice([1, 1, 2, 3]))]
                results = [self._said("tool") | {"tool_call_id": call["id"]} for call in calls]
                messages += [self._reply(calls), *self._random.sample(results, len(results))]
            messages.append(self._reply([]))
        messages = messages[: choice([-1, -1, -1, -1, -2, None])] or messages[:1]
        # Compaction drops the start, and interruptions and reminders drop and add messages anywhere.
        messages = messages[self._random.randrange(len(messages)) if chance() < 0.3 else 0 :]
        for _ in range(choice([0, 0, 1, 2])):
            place = self._random.randrange(len(messages) + 1)
            added = [
                *map(self._said, ("user", "assistant", "system", "developer")),
                {"role": "assistant", "content": ""},
            ]
            messages[place : place + (place > 0 and chance() < 0.4)] = choice([[], *([each] for each in added)])
        return [
            *map(self._said, choice([[], [], ["system"], ["system"], ["developer"], ["system", "developer"]])),
            *messages,
        ]

    def faults(self, prompt, open_turn, reasons):
        """Of reasoning, the prompt must have what led to the calls of the current turn."""
        messages, is_current = [], reasons
        for message in reversed(self.messages):
            is_current = is_current and (message["role"] == "tool" or "tool_calls" in message)
            messages.append(message if is_current else message | {"reasoning_content": None})
        texts = re.findall(_TEXT, json.dumps([messages, self.tools], ensure_ascii=False))
        is_open = re.search(rf"(?s)({open_turn})\Z", prompt)
        return [text for text in texts if text not in prompt] + ([] if is_open else ["no open turn"])


def tokenizers(folder, template):
    """Ours and transformers', with a token for each marker that the template has."""
    names = re.findall(
        r"<\|[\w\"]*\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response|\w+_of_turn)>", template
    )
    return byte_level(folder, added=sorted(set(names)), template=template), AutoTokenizer.from_pretrained(folder)


def for_transformers(messages):
    """A history as servers give it to a template: arguments are parsed, and reasoning has both of its names."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message |= {"content": message["content"] or "", "role": message["role"].replace("developer", "system")}
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            is_cut = function["arguments"].startswith("{") and not function["arguments"].endswith("}")
            function["arguments"] = function["arguments"] if is_cut else json.loads(function["arguments"] or "{}")
    return messages


def has_later_system(messages):
    """A template that takes one system message may let another pass by chance, under a role that it invents."""
    return any(message["role"] == "system" for message in messages[1:])


def has_result(messages):
    """Some templates invent a role for results, or pass them off as the user's own words."""
    return any(message["role"] == "tool" for message in messages)


def check_histories(folder, template, open_turn, count, *, reasons=False, misread=()):
    """Each history is accepted, loses no text, ends in `open_turn`, and has transformers' tokens if those are right.

    They are not if one of the `misread` tests holds of the history. `reasons` says that reasoning can be rendered.
    """
    (ours, theirs), compared = tokenizers(folder, template), 0
    for agent in map(Agent, range(count)):
        variables = agent.variables | ({"tools": agent.tools} if agent.tools else {})
        tokens = ours.encode_chat(agent.messages, None, variables)
        assert not agent.faults(ours.decode(tokens), open_turn, reasons), ours.decode(tokens)
        messages = for_transformers(agent.messages)
        try:
            expected = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
        except Exception:
            continue
        if not (
            agent.spells_markers or agent.faults(expected, open_turn, reasons) or any(f(messages) for f in misread)
        ):
            assert ours.decode(tokens) == expected, f"{ours.decode(tokens)!r} is not {expected!r}"
            assert tokens == theirs.encode(expected, add_special_tokens=False)
            compared += 1
    assert compared
