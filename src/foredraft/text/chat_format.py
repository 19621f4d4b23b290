"""What a chat template shows about its model: how it writes calls and reasoning, and how hard it can be asked to think.

Everything is learnt from rendered probes, when it is first needed.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from foredraft.text.probes import ANSWER, CALL, NEEDLE, REASONING, RESULT, SYSTEM, TOOLS, USER, Probes
from foredraft.text.reply_formats import (
    AS_THINK_TAGS,
    REASONING_TAGS,
    TOOL_FORMATS,
    Tags,
    Thinking,
    ToolFormat,
)

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The variables that set an effort, each with the levels that its models know if the template prints any word given.
_EFFORT_VARIABLES = {"reasoning_effort": EFFORTS[2:5], "reasoning_strength": EFFORTS[2:6]}
_SWITCHES = ("enable_thinking", "thinking")


class ChatFormat:
    def __init__(
        self, template: str, tool_format: str | None = None, bos_token: str = "<s>", eos_token: str = "</s>"
    ) -> None:
        """`tool_format` overrules the format that the template shows."""
        self.template, self.eos_token, self._given_format = template, eos_token, tool_format
        self.probes = Probes(template, {"bos_token": bos_token, "eos_token": eos_token})

    @cached_property
    def renders_tools(self) -> bool:
        """If False, the prompt itself must list the tools and show how to call them."""
        return any(
            NEEDLE in self.probes.render(*(each | {"content": "a"} for each in messages), tools=TOOLS)
            for messages in ([USER], [SYSTEM, USER])
        )

    @cached_property
    def shown_format(self) -> str | None:
        """The name of the format in which the template writes calls, or tells the model to write them."""
        conversations = [USER], [USER, CALL | REASONING, RESULT], [USER, CALL, ANSWER, USER]
        prompts = [self.probes.render(*messages, tools=TOOLS) for messages in conversations]
        found = (name for name, form in TOOL_FORMATS.items() for each in prompts if re.search(form.signature, each))
        return next(found, None)

    @property
    def knows_tool_format(self) -> bool:
        """False if the template has the model call tools in a format that has no entry."""
        return bool(self._given_format or self.shown_format) or not self.renders_tools

    @property
    def tool_format(self) -> ToolFormat:
        return TOOL_FORMATS[self._given_format or self.shown_format or "hermes"]

    @cached_property
    def tags(self) -> Tags | None:
        """The markers around the model's reasoning, if the template writes them or strips them from an old reply."""
        if self.tool_format.channels:
            return self.tool_format.channels
        render = self.probes.render
        shown = render(USER, CALL | REASONING, RESULT, tools=TOOLS if self.renders_tools else None)
        shown += render(USER, ANSWER | REASONING, add_generation_prompt=False)
        shown += "".join(render(USER, **dict.fromkeys(_SWITCHES, on)) for on in (True, False))
        for tags in REASONING_TAGS:
            old = render(USER, ANSWER | {"content": f"{tags.opener}\nHm.{tags.closer}Yes."}, USER, ANSWER, USER)
            if any(tag in shown for tag in tags) or ("Yes." in old and "Hm." not in old):
                return tags
        return None

    @property
    def rewrites(self) -> Mapping[str, str]:
        """What a reply that is not parsed shows in place of each of some markers."""
        return AS_THINK_TAGS.get(self.tags, {}) if self.tags else {}

    @property
    def efforts(self) -> tuple[str, ...]:
        """The levels of reasoning effort that the template has. Most have none, and at most a switch."""
        return self._effort_variable[1]

    def with_effort(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Translate `reasoning_effort` to the template's switch and its nearest level. Other variables prevail."""
        given = dict(variables)
        if (effort := given.get("reasoning_effort")) not in EFFORTS:
            return given
        del given["reasoning_effort"]
        name, levels = self._effort_variable
        switch = {self._switch: given.get("enable_thinking", effort != "none")}
        return switch | ({name: _nearest(effort, levels)} if levels else {}) | given

    def thinking(self, prompt_end: str) -> Thinking:
        """Tell from the end of a prompt whether the reply has reasoning. A template turns it off by closing it."""
        if self.tags is None or prompt_end.rstrip().endswith(self.tags.closer):
            return "never"
        return "begun" if prompt_end.rstrip().endswith(self.tags.opener) else "may"

    def after_tool_result(self) -> str:
        """Return the text that starts a reply to a tool's result, where the model would otherwise be free to reason.

        SmolLM3, whose template has this switch, calls its tools for ever if it reasons there.
        """
        free, told = (self.probes.render(SYSTEM | {"content": text}, USER) for text in ("a", "/no_think"))
        return "<think>\n\n</think>\n" if (self.thinking(free), self.thinking(told)) == ("may", "never") else ""

    def continued(self, prompt: str, content: str | None) -> tuple[Thinking, str]:
        """For a prompt that ends inside a message, return the state of its reasoning and its answer so far.

        `content` is that message's, or None if its reasoning is what goes on.
        """
        if self.tags is None or content is None:
            return "begun" if self.tags else "never", content or ""
        before = self.thinking(prompt.rstrip().removesuffix(content.strip()))
        if not content.strip():
            return before, ""
        if before != "begun" and not content.lstrip().startswith(self.tags.opener):
            return "never", content
        _, closed, answer = content.partition(self.tags.closer)
        return "never" if closed else "begun", answer.lstrip()

    @cached_property
    def _switch(self) -> str:
        """The variable that turns reasoning on and off."""
        render = self.probes.render
        working = (name for name in _SWITCHES if render(USER, **{name: True}) != render(USER, **{name: False}))
        return next(working, _SWITCHES[0])

    @cached_property
    def _effort_variable(self) -> tuple[str, tuple[str, ...]]:
        """The variable that sets the effort, and the levels that the template tells from a word with no meaning."""
        for name, known in _EFFORT_VARIABLES.items():
            default, unknown, *prompts = (
                self.probes.render(USER, **{self._switch: True}, **level)
                for level in ({}, *({name: word} for word in ("unheard", *EFFORTS)))
            )
            if "unheard" in unknown:
                return name, known
            by_level = dict(zip(EFFORTS, prompts, strict=True))
            if levels := {level for level, prompt in by_level.items() if prompt not in ("", unknown)}:
                # A template that passes over unknown words also passes over its default, which is the middle.
                levels |= {"medium"} if unknown == default else set()
                return name, tuple(level for level in EFFORTS if level in levels)
        return "", ()


def _nearest(effort: str, levels: tuple[str, ...]) -> str:
    """Of two levels that are as near, the higher wins. A little reasoning is never rounded down to none."""
    wanted = EFFORTS.index(effort)
    return min(reversed(levels), key=lambda level: (level == "none" != effort, abs(EFFORTS.index(level) - wanted)))
