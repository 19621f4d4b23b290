"""Reads a request of Anthropic's Messages API."""

import json
import re
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import Field

from foredraft.server.protocols.bodies import ChatBody
from foredraft.server.protocols.content import as_parts, available, joined_text
from foredraft.server.protocols.fields import Items, Json, Open, is_hosted, not_served, unsupported
from foredraft.server.protocols.reasoning import reasoning_switch
from foredraft.server.protocols.transcript import Transcript

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code starts its system prompt with this line for Anthropic's accounts. It changes, and would spoil the prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_OLDER_USER = re.compile(r"(user_[0-9a-f]{64}_account_[0-9a-f-]*)_session_.*")
# Another server ran these tools, in a conversation that has since moved here. Its replies say what they found.
_HOSTED_BLOCKS = re.compile(r"(server|mcp)_tool_use|\w+_tool_result")


class _Metadata(Open):
    user_id: str | int = ""

    def person(self) -> str:
        """Claude Code adds its session's id to the user's, but one person's sessions share a long system prompt."""
        user = str(self.user_id)
        with suppress(ValueError, RecursionError):
            if user.startswith('{"device_id":'):
                return json.dumps({key: each for key, each in json.loads(user).items() if "session_id" not in key})
        return found[1] if (found := _OLDER_USER.match(user)) else user


class _OutputConfig(Open):
    format: Json | None = None
    effort: str | None = None


class _Turn(Open):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json] = []
    output_config: _OutputConfig = _OutputConfig()


class _ToolChoice(Open):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Conversation(Transcript):
    """The messages and the tools that a list of content blocks adds up to."""

    def __init__(self, tools: list[Json]) -> None:
        super().__init__()
        self._declared, self._defined = tools, dict[str, Json]()
        # A deferred tool waits for a search to find it. No hosted search runs here, so with one, all are offered.
        searches = any(str(tool.get("type")).startswith("tool_search_tool") for tool in tools)
        self._hidden = {str(tool.get("name")) for tool in tools if tool.get("defer_loading") and not searches}

    def functions(self) -> list[Json]:
        tools = [
            *(tool for tool in self._declared if str(tool.get("name")) not in self._defined),
            *self._defined.values(),
        ]
        return [_function(tool) for tool in tools if not (is_hosted(tool) or str(tool.get("name")) in self._hidden)]

    def add(self, role: str, block: Json) -> None:
        match role, block:
            case "system", {"type": "text", "text": str(text)}:
                if text := _BILLING_LINE.sub("", text):
                    self.say(role, as_parts(text))
            case "system", {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                self._hidden.discard(name)
                self.say(role, as_parts(available(name)))
            case "system", {"type": "tool_addition", "tool": {"definition": {"name": str(name)}}}:
                self._defined[name] = block["tool"]["definition"]
                self.add(role, block | {"tool": {"type": "tool_reference", "name": name}})
            case "system", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                self._hidden.add(name)
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                self.think(text)
            case "assistant", {"type": str(kind)} if kind == "redacted_thinking" or _HOSTED_BLOCKS.fullmatch(kind):
                pass
            case "assistant", {"type": "tool_use", "id": call_id, "name": str(name), "input": arguments}:
                self.call(call_id, name, arguments)
            case "user", {"type": "tool_result", "tool_use_id": call_id}:
                parts = as_parts(block.get("content") or "")
                self.result(call_id, joined_text(parts, "messages"))
                self._hidden -= {part["tool_name"] for part in parts if part["type"] == "tool_reference"}
            case _:
                self.say(role, [block])


def _function(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise not_served("A tool", tool, "tools")
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    return {"type": "function", "function": {ours: tool[theirs] for theirs, ours in names.items() if theirs in tool}}


class MessagesBody(Open):
    """Its other fields are those of a chat completion, under either API's names."""

    model: str = ""
    messages: Annotated[Items[_Turn], Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])]
    system: str | Items[Json] = ""
    tools: Items[Json] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    output_config: _OutputConfig = _OutputConfig()
    output_format: Json | None = None
    metadata: _Metadata = _Metadata()
    stream: bool = False

    def as_chat(self, *, thinks: bool) -> ChatBody:
        """In this API a model reasons only when asked to. With `thinks`, the server's own setting decides instead."""
        extra, choice = self.model_extra or {}, self.tool_choice
        if extra.get("thread"):
            error = unsupported("thread", "this server stores nothing, so send the whole conversation as messages")
            error.fields["error"]["details"] = {"error_code": "thread_unsupported_request"}  # The SDK then does so.
            raise error
        for name in filter(extra.get, ("compaction", "container", "mcp_servers", "logprobs", "prompt_logprobs")):
            raise unsupported(name)
        if any(is_hosted(tool) and tool.get("name") == choice.name for tool in self.tools):
            raise not_served("A tool_choice", {"type": choice.name}, "tool_choice")
        conversation, effort = _Conversation(self.tools), self.output_config.effort or extra.get("reasoning_effort")
        for turn in [_Turn(role="system", content=self.system), *self.messages]:
            effort = turn.output_config.effort or effort
            for block in as_parts(turn.content):
                conversation.add(turn.role, block)
        messages = conversation.messages()
        prefills = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        fields = {
            "model": self.model,
            "stream": self.stream,
            "n": 1,
            "messages": messages,
            "continue_final_message": prefills or None,
            "tools": conversation.functions(),
            "tool_choice": _TOOL_CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": self.output_config.format or self.output_format,
            "reasoning_effort": effort,
        }
        if user := self.metadata.person():
            fields["user"] = user
        if not thinks and reasoning_switch(extra, effort) is None:
            fields["thinking"] = False
        return ChatBody.model_validate(extra | fields)
