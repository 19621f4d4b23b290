"""How each family of models writes tool calls and reasoning, and how its chat template shows which way that is.

The grammar that constrains a reply and the parser that reads it both work from these, so they cannot disagree.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from foredraft.text.messages import Message, plain_data

THINK, END_THINK = "<think>", "</think>"

Thinking = Literal["never", "may", "begun"]
"""Whether a reply has reasoning: it cannot, it may open with THINK, or the prompt has opened the reasoning already."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A call is written as `opener`, `lead`, `{"name": NAME, "<arguments_key>": ARGUMENTS`, `tail` and `closer`."""

    opener: str = ""
    """The marker that starts a call. A format without one can call only once, at the start of a reply."""
    closer: str = ""
    lead: str = ""
    arguments_key: str
    tail: str
    separator: str = ""
    """If set, all calls share one opener, and this stands between one call's arguments and the next call."""
    optional_token: str = ""
    """A special token that the model may write before a call."""

    def header(self, name: str) -> str:
        """Return the text between the opener and the arguments."""
        return self.lead + self._named(name)

    def next_header(self, name: str) -> str:
        """Return the text between one call's arguments and those of the next, in a format with a `separator`."""
        return self.separator + self._named(name)

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        """Write calls, each given as a function's name and its arguments, as the model would."""
        ending = self.tail + self.closer
        written = (self._named(name) + json.dumps(arguments, ensure_ascii=False) for name, arguments in calls)
        return (
            self.opener + self.lead + (self.separator or f"{ending}\n{self.opener}{self.lead}").join(written) + ending
        )

    def _named(self, name: str) -> str:
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '


TOOL_FORMATS = {
    "hermes": ToolFormat(opener="<tool_call>", closer="</tool_call>", lead="\n", arguments_key="arguments", tail="}\n"),
    "llama3": ToolFormat(arguments_key="parameters", tail="}", optional_token="<|python_tag|>"),
    "granite": ToolFormat(opener="<|tool_call|>", lead="[", arguments_key="arguments", separator="}, ", tail="}]"),
}

# Each format's template holds this text. Any other template gets Hermes's format, which Qwen and SmolLM3 use too.
_SIGNATURES = {"llama3": "ipython", "granite": "<|tool_call|>"}


@dataclass(frozen=True, kw_only=True)
class Function:
    """A function that the model is offered as a tool."""

    name: str
    parameters: Mapping[str, Any] | None = None
    """The JSON schema of its arguments. None means that it takes none."""
    strict: bool = False
    """True if a schema that cannot be enforced in full is to be refused."""


@dataclass(frozen=True, kw_only=True)
class ReplyLayout:
    """What one chat reply may hold: reasoning, and then an answer or tool calls."""

    thinking: Thinking = "never"
    format: ToolFormat
    functions: Sequence[Function] = ()
    """The functions that the prompt lists."""
    callable: Sequence[Function] = ()
    """The functions that the reply may call."""
    must_call: bool = False
    parallel_calls: bool = False

    def markers(self) -> list[str]:
        """Return the texts that the parser must see, even if the tokenizer holds them as special tokens."""
        reasoning = [THINK, END_THINK] if self.thinking != "never" else []
        return reasoning + ([self.format.opener, self.format.closer] if self.callable else [])


class ChatFormat:
    """What a chat template can render, and how the replies of its model are written."""

    def __init__(self, template: str, tool_format: str | None = None) -> None:
        """Inspect the source of a template. `tool_format` overrules the format that it suggests."""
        suggested = next((name for name, text in _SIGNATURES.items() if text in template), "hermes")
        self.tool_format = TOOL_FORMATS[tool_format or suggested]
        self.renders_tools = "tools" in template
        self.renders_developer = "developer" in template
        self._renders_tool_calls = "tool_calls" in template
        self._tool_role = "tool_response" if "== 'tool_response'" in template else "tool"  # as in Granite 3.0
        self._reasons = THINK in template or END_THINK in template

    def thinking(self, prompt_end: str) -> Thinking:
        """Tell from the end of a prompt whether the reply has reasoning. A template turns it off by closing it."""
        if not self._reasons or prompt_end.rstrip().endswith(END_THINK):
            return "never"
        return "begun" if prompt_end.rstrip().endswith(THINK) else "may"

    def adapt(self, message: Message) -> Message:
        """Rewrite a message whose tool calls or tool result the template would silently drop."""
        if message["role"] == "tool":
            return message | {"role": self._tool_role}
        return self.inline_tool_calls(message)

    def inline_tool_calls(self, message: Message) -> Message:
        """Move `tool_calls` into the content if the template ignores them, as those of SmolLM3 and Granite do."""
        if self._renders_tool_calls or not message.get("tool_calls"):
            return message
        functions = [call.get("function", call) for call in plain_data(message["tool_calls"])]
        calls = self.tool_format.write([(each["name"], parse_arguments(each.get("arguments"))) for each in functions])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": f"{message['content']}\n{calls}" if message["content"] else calls}


def parse_arguments(arguments: Any) -> Any:
    """OpenAI's protocol gives a call's arguments as JSON text, and templates expect an object."""
    try:
        return json.loads(arguments or "{}")
    except (TypeError, ValueError, RecursionError):
        return arguments
