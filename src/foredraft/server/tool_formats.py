"""How models write a call to a tool. The grammar and the parser both work from this, so they cannot disagree."""

import json
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A call is `opener`, the header, the arguments as a JSON object, `tail` and `closer`."""

    opener: str = ""
    """A format without one can call only at the start of a reply, and only once."""
    closer: str = ""
    lead: str = ""
    arguments_key: str
    tail: str
    optional_token: str = ""
    """A special token that may come first."""

    def header(self, name: str) -> str:
        return f'{self.lead}{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, name: str, arguments: object) -> str:
        return self.opener + self.header(name) + json.dumps(arguments, ensure_ascii=False) + self.tail + self.closer


FORMATS = {
    "hermes": ToolFormat(opener="<tool_call>", closer="</tool_call>", lead="\n", arguments_key="arguments", tail="}\n"),
    "llama3": ToolFormat(arguments_key="parameters", tail="}", optional_token="<|python_tag|>"),
}
