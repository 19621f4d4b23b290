"""Reads a request of OpenAI's Responses API. Nothing is stored, so each request brings the whole conversation."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from foredraft.params import check_schema
from foredraft.server.protocols.bodies import ChatBody
from foredraft.server.protocols.content import as_parts, available, joined_text
from foredraft.server.protocols.fields import Items, Json, Open, not_served, unsupported
from foredraft.server.protocols.responses_tools import CUSTOM_INPUT, Toolbox, flat_name, tool_choice
from foredraft.server.protocols.transcript import Transcript

SUMMARY_LEAD = "The earlier part of this conversation has been replaced by this summary:\n"
"""The start of a `compaction` item that this server has written. Its `encrypted_content` is plain text."""

_SUMMARY_REQUEST = (
    "The conversation so far will now be replaced by your summary of it. Write down the task, what has been done and "
    "learned, and what remains to do, with every name and detail that the work still needs."
)
_FOREIGN_SUMMARY = "[The earlier part of this conversation was left out here, because another server encrypted it.]"
_STORED = ("previous_response_id", "conversation", "prompt", "background")
# Another server ran these tools, in a conversation that has since moved here. Its replies say what they found.
_HOSTED_ITEMS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")


class _Text(Open):
    format: Json | None = None


class _Conversation(Transcript):
    """The messages, tools and settings that a list of input items adds up to."""

    def __init__(self) -> None:
        super().__init__()
        self.tools = Toolbox()
        self.settings: Json = {}
        self.compacts = False
        """True if the reply is to be a summary that replaces the conversation."""

    def add(self, item: Json) -> None:
        call_id, namespace = item.get("call_id"), item.get("namespace")
        match item:
            case {"type": "function_call", "name": str(name), "arguments": arguments}:
                self.call(call_id, flat_name(name, namespace), arguments)
            case {"type": "custom_tool_call", "name": str(name), "input": text}:
                self.call(call_id, flat_name(name, namespace), {CUSTOM_INPUT: text})
            case {"type": "tool_search_call", "arguments": arguments}:
                self.call(call_id, "tool_search", arguments)
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                self.result(call_id, joined_text(output, "input"))
            case {"type": "tool_search_output", "tools": list(tools)}:
                self.result(call_id, "\n".join(map(available, self.tools.add(tools))) or "No tool was found.")
            case {"type": "additional_tools", "tools": list(tools)}:
                self.tools.add(tools)
            case {"type": "configuration_update", "reasoning": {"effort": str(effort)}} if not item.get("tools"):
                self.settings["reasoning_effort"] = effort
            case {"type": "reasoning"}:
                self.think(joined_text(item.get("content") or item.get("summary") or "", "input"))
            case {"type": "compaction_trigger"}:
                self.add({"role": "user", "content": _SUMMARY_REQUEST})
                self.compacts = True
            case {"type": "compaction", "encrypted_content": str(text)}:
                self.add({"role": "user", "content": text if text.startswith(SUMMARY_LEAD) else _FOREIGN_SUMMARY})
            case {"type": "agent_message", "content": content}:
                self.add({"role": "user", "content": list(map(_unsealed, as_parts(content)))})
            case {"role": role, "content": content}:
                self.say(role, as_parts(content), joins=role == "assistant")
            case _ if item.get("type") not in _HOSTED_ITEMS:
                raise not_served("An input item", item, "input")


def _unsealed(part: Json) -> Json:
    """Codex takes a message between its agents for encrypted, but a model of this server has written it plainly."""
    match part:
        case {"type": "encrypted_content", "encrypted_content": text}:
            return {"type": "text", "text": text}
    return part


class ResponsesBody(Open):
    """Its other fields are those of a chat completion, under either API's names."""

    model: str = ""
    input: Annotated[str | Items[Json], Field(examples=["Hello"])]
    instructions: str | None = None
    tools: Items[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    text: _Text = _Text()
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False

    @cached_property
    def conversation(self) -> _Conversation:
        conversation = _Conversation()
        conversation.tools.add(self.tools)
        if self.instructions:
            conversation.add({"role": "system", "content": self.instructions})
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            conversation.add(item)
        return conversation

    def as_chat(self) -> ChatBody:
        extra = self.model_extra or {}
        for name in filter(extra.get, _STORED):
            raise unsupported(name, "this server stores nothing, so send the whole conversation as input")
        for name in filter(extra.get, ("top_logprobs", "logprobs", "prompt_logprobs")):
            raise unsupported(name, "use /v1/chat/completions")
        check_schema({"echoed": [self.tools, self.tool_choice, self.text.format]})  # The reply repeats these.
        conversation = self.conversation
        fields = {
            **self.model_dump(include={"model", "stream", "truncation"}),
            "n": 1,
            "messages": conversation.messages(),
            "tools": list(conversation.tools.functions.values()),
            "tool_choice": "none" if conversation.compacts else tool_choice(self.tool_choice),
            "response_format": None if conversation.compacts else self.text.format,
        }
        return ChatBody.model_validate(extra | conversation.settings | fields)
