"""Learns what a chat template does by rendering small conversations. Its source is a program, and is never read."""

import itertools
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from foredraft.text.chat_template import render_template
from foredraft.text.messages import Message

NEEDLE = "needle"
"""Stands for the client's text in a probe. It should appear in the prompt."""


def call(arguments: object, call_id: str = "call00001") -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": arguments}}


SYSTEM, DEVELOPER, USER, ANSWER = (
    {"role": role, "content": NEEDLE} for role in ("system", "developer", "user", "assistant")
)
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [call({"place": NEEDLE})]}
REMARK = CALL | {"content": NEEDLE}
RESULT = {"role": "tool", "tool_call_id": "call00001", "content": NEEDLE}
REASONING = {"reasoning_content": NEEDLE}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "look", "description": NEEDLE, "parameters": _PARAMETERS}}]


def numbered(probe: Any) -> tuple[Any, list[str]]:
    """Return a copy of a probe in which no two needles are alike, and those needles."""
    numbers = itertools.count()
    text = re.sub(NEEDLE, lambda _: f"{NEEDLE}{next(numbers)}x", json.dumps(probe))
    return json.loads(text), re.findall(rf"{NEEDLE}\d+x", text)


class Probes:
    """Renders probes under one template."""

    def __init__(self, template: str, special_tokens: Mapping[str, str]) -> None:
        self._template, self._special_tokens = template, special_tokens

    def render(self, *messages: Message, **variables: Any) -> str:
        """Return the prompt, which is empty if the template refuses the conversation."""
        try:
            return render_template(self._template, messages, {**self._special_tokens, **variables})
        except Exception:  # A template is a program, and can fail in any way.
            return ""

    def is_open(self, prompt: str) -> bool:
        """Whether a prompt ends as one does after the user has spoken."""
        return prompt.endswith(self._generation_prompt)

    def copies_role(self, role: str, messages: list[Message]) -> bool:
        """Whether the template writes `role` just as it would write a role that no model has ever seen."""
        unseen = "stranger"
        renamed = self.render(*(each | {"role": unseen} if each["role"] == role else each for each in messages))
        return unseen in renamed and renamed.replace(unseen, role) == self.render(*messages)

    @cached_property
    def turn_opener(self) -> str:
        """The text that starts the model's turn, both in a history and at the end of a prompt."""
        return _common_start(self.render(USER), self.render(USER, ANSWER, USER))[len(self._question) :]

    @cached_property
    def turn_closer(self) -> str:
        """The text that ends the model's turn, whether or not another turn follows."""
        prompts = (
            self.render(USER | {"content": "a"}, ANSWER, *rest, add_generation_prompt=False) for rest in ([], [USER])
        )
        return _common_start(*(prompt.partition(NEEDLE)[2] for prompt in prompts))

    @cached_property
    def _question(self) -> str:
        """A prompt up to the end of the user's turn."""
        return _common_start(self.render(USER), self.render(USER, add_generation_prompt=False))

    @cached_property
    def _generation_prompt(self) -> str:
        """How a prompt ends when the model is to speak. Mistral's models speak wherever a user's turn ends."""
        prompt = self.render(USER)
        return prompt.removeprefix(self._question) or prompt.partition(NEEDLE)[2]


def _common_start(one: str, other: str) -> str:
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return one[: len(list(same))]
