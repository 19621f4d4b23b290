"""What a chat template shows about its model: how replies are written, and which messages it can render."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from foredraft.text.chat_template import render_template
from foredraft.text.messages import Message, plain_data
from foredraft.text.reply_formats import (
    AS_THINK_TAGS,
    HARMONY_TAGS,
    REASONING_TAGS,
    RESULT_TAGS,
    TOOL_FORMATS,
    Thinking,
)

_PROBE = "FOREDRAFT_PROBE"


class ChatFormat:
    def __init__(self, template: str, tool_format: str | None = None) -> None:
        """Inspect the source of a template. `tool_format` overrules the format that it shows."""
        shown = next((name for name, form in TOOL_FORMATS.items() if re.search(form.signature, template)), None)
        self.renders_tools = re.search(r"\btools\b(?!['\"])", template) is not None
        """If False, the prompt itself must list the tools and show how to call them."""
        self.knows_tool_format = bool(tool_format or shown) or not self.renders_tools
        """False if the template has the model call tools in a format that has no entry."""
        self.tool_format = TOOL_FORMATS[tool_format or shown or "hermes"]
        shown_tags = next((tags for tags in REASONING_TAGS if any(tag in template for tag in tags)), None)
        self.tags = HARMONY_TAGS if self.tool_format.channels else shown_tags
        """The markers around the model's reasoning, if it reasons."""
        self.rewrites = AS_THINK_TAGS.get(self.tags, {}) if self.tags else {}
        """What a reply that is not parsed shows in place of each of some markers."""
        self.template = template

    @cached_property
    def renders_system(self) -> bool:
        return self._renders("system", "user")

    @cached_property
    def renders_later_system(self) -> bool:
        """Whether a system message may be any but the first."""
        return self._renders(*["system"] * self.renders_system, "user", "assistant", "system", "user")

    def thinking(self, prompt_end: str) -> Thinking:
        """Tell from the end of a prompt whether the reply has reasoning. A template turns it off by closing it."""
        if self.tags is None or prompt_end.rstrip().endswith(self.tags.closer):
            return "never"
        return "begun" if prompt_end.rstrip().endswith(self.tags.opener) else "may"

    def after_tool_result(self) -> str:
        """Return the text that starts a reply to a tool's result, where the model would otherwise be free to reason.

        SmolLM3, whose template has this switch, calls its tools for ever if it reasons there.
        """
        return "<think>\n\n</think>\n" if "/no_think" in self.template and self.tags else ""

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

    def adapt(self, message: Message) -> Message:
        """Rewrite a message that the template would silently drop, or refuse."""
        message = self._with_reasoning(self.with_known_role(message))
        if length := self.tool_format.id_length:
            message = _with_short_ids(message, length)
        if message["role"] == "tool" and "== 'tool_response'" in self.template:  # Granite 3.0 has a role of its own.
            return message | {"role": "tool_response"}
        return self.with_rendered_calls(message)

    def with_parsed_calls(self, message: Message) -> Message:
        """Parse the arguments of calls that will be written into the content, before their text is marked as text."""
        if "tool_calls" in self.template or not message.get("tool_calls"):
            return message
        calls = plain_data(message["tool_calls"])
        for function in (call.get("function", call) for call in calls):
            function["arguments"] = parse_arguments(function.get("arguments"))
        return message | {"tool_calls": calls}

    def with_rendered_calls(self, message: Message) -> Message:
        return message if "tool_calls" in self.template else self.inline_tool_calls(message)

    def with_tagged_result(self, message: Message) -> Message:
        """Tag a tool's result as Hermes's format does, if the template would pass it off as the user's own words."""
        is_bare = (
            not re.search("tool_calls|tool_response", self.template) and self.tool_format == TOOL_FORMATS["hermes"]
        )
        if message["role"] != "tool" or not is_bare or message["content"].startswith(RESULT_TAGS.opener):
            return message
        return message | {"content": tagged_result(message["content"])}

    def with_known_role(self, message: Message) -> Message:
        is_unknown = message["role"] == "developer" and "developer" not in self.template
        return message | {"role": "system"} if is_unknown else message

    def inline_tool_calls(self, message: Message) -> Message:
        """Move `tool_calls` into the content, for a template that ignores them, as those of SmolLM3 and Granite do."""
        if not message.get("tool_calls"):
            return message
        functions = [call.get("function", call) for call in plain_data(message["tool_calls"])]
        calls = self.tool_format.write([(each["name"], each.get("arguments", {})) for each in functions])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": f"{message['content']}\n{calls}" if message["content"] else calls}

    def _with_reasoning(self, message: Message) -> Message:
        """Give an earlier reply's reasoning under the names that templates read, wherever the client has put it."""
        if message["role"] != "assistant":
            return message
        reasoning, content = message.get("reasoning_content") or message.get("reasoning"), message["content"]
        if self.rewrites and (shown := re.match(r"(?s)\s*<think>(.*?)</think>\s*", content)):
            reasoning, content = shown[1].strip(), content[shown.end() :]
        if not isinstance(reasoning, str):
            return message
        # gpt-oss's template refuses a call that has both content and reasoning.
        names = ["reasoning_content", *([] if content and message.get("tool_calls") else ["thinking"])]
        return (
            dict.fromkeys(names, reasoning) | {k: v for k, v in message.items() if v is not None} | {"content": content}
        )

    def _renders(self, *roles: str) -> bool:
        """Render a conversation of these roles, and return whether all its system messages are in the result."""
        messages = [{"role": role, "content": f"{_PROBE}{index}"} for index, role in enumerate(roles)]
        try:
            prompt = render_template(self.template, messages, {"bos_token": "", "eos_token": ""})
        except Exception:  # A template is a program, and can fail in any way.
            return False
        return all(message["content"] in prompt for message in messages if message["role"] == "system")


def tagged_result(content: str) -> str:
    return f"{RESULT_TAGS.opener}\n{content}\n{RESULT_TAGS.closer}"


def parse_arguments(arguments: Any) -> Any:
    """OpenAI's protocol gives a call's arguments as JSON text, and templates expect an object."""
    try:
        return json.loads(arguments or "{}")
    except (TypeError, ValueError, RecursionError):
        return arguments


def _with_short_ids(message: Message, length: int) -> Message:
    def short(call_id: object) -> str:
        fits = isinstance(call_id, str) and len(call_id) == length and call_id.isalnum()
        return str(call_id) if fits else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:length]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    calls: Sequence[Message] = plain_data(message.get("tool_calls") or ())
    return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in calls]} if calls else message
