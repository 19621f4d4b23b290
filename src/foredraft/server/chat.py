"""Turns a chat request into the conversation that the template gets, and into the layout of the reply."""

import json
from typing import Any

from foredraft.server.errors import ApiError
from foredraft.server.protocol import ChatBody, Tool
from foredraft.server.protocol import Message as MessageBody
from foredraft.text.messages import Message, check_messages
from foredraft.text.reply_formats import ChatFormat, Function, ReplyLayout, Thinking, parse_arguments

_TOOLS_PROMPT = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\nTo call one, write its name and arguments so:\n{call}"
)


def conversation(body: ChatBody, chat_format: ChatFormat) -> tuple[list[Message], dict[str, Any]]:
    """Return the messages and the template's variables. A template that renders no tools is given them as text."""
    checked = check_messages([_template_message(message, chat_format) for message in body.messages])
    messages, variables = list(map(chat_format.inline_tool_calls, checked)), body.template_variables()
    tools = [tool.model_dump(exclude_unset=True) for tool in body.tools]
    if chat_format.renders_tools:
        return messages, variables | ({"tools": tools} if tools else {})
    messages = list(map(_tool_result_as_user_message, messages))
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = chat_format.tool_format.write([("NAME", {"ARGUMENT": "VALUE"})])
        system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        system.append(_TOOLS_PROMPT.format(tools=listed, call=example))
        messages.insert(0, {"role": "system", "content": "\n\n".join(system)})
    return messages, variables


def reply_layout(body: ChatBody, chat_format: ChatFormat, thinking: Thinking, *, structured: bool) -> ReplyLayout:
    """Check the request's tools and its `tool_choice`. `structured` says whether it asks for structured output."""
    functions = [Function(**tool.function.model_dump(include={"name", "parameters", "strict"})) for tool in body.tools]
    choice = body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError(400, "Two tools have the same name; rename one.", param="tools")
    if isinstance(choice, Tool):
        allowed = [function for function in functions if function.name == choice.function.name]
    else:
        allowed = [] if choice == "none" else functions
    if (must_call := choice not in ("auto", "none")) and not allowed:
        raise ApiError(400, "tool_choice asks for a tool that is not in tools; add it.", param="tool_choice")
    if structured and allowed and not (must_call or chat_format.tool_format.opener):
        message = "This model's calls cannot be told from a structured answer; set tool_choice to none or required."
        raise ApiError(400, message, param="tool_choice")
    if functions and body.ignore_eos:
        raise ApiError(400, "A reply with tools must be able to end; drop ignore_eos.", param="ignore_eos")
    return ReplyLayout(
        thinking=thinking,
        format=chat_format.tool_format,
        functions=functions,
        callable=allowed,
        must_call=must_call,
        parallel_calls=body.parallel_tool_calls and not isinstance(choice, Tool),
    )


def _template_message(message: MessageBody, chat_format: ChatFormat) -> Message:
    fields: Message = message.model_dump(exclude_unset=True) | {"content": message.content}
    if message.role == "developer" and not chat_format.renders_developer:
        fields["role"] = "system"
    if not message.tool_calls:  # Some templates ask only whether the key is present.
        fields.pop("tool_calls", None)
    for call in fields.get("tool_calls", ()):
        call["function"]["arguments"] = parse_arguments(call["function"].get("arguments"))
    return fields


def _tool_result_as_user_message(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
