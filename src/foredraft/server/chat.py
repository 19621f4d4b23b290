"""Turns a chat request into the conversation that the template gets, and into the layout of the reply."""

from typing import Any

from foredraft.params import check_schema
from foredraft.server.errors import ApiError
from foredraft.server.protocols.bodies import AllowedTools, ChatBody, Tool
from foredraft.text.chat_format import ChatFormat
from foredraft.text.messages import Message, check_messages
from foredraft.text.reply_formats import TOOL_FORMATS, Function, ReplyLayout, Thinking


def conversation(body: ChatBody, chat_format: ChatFormat) -> tuple[list[Message], dict[str, Any]]:
    """Return the messages and the template's variables."""
    if body.tools and not chat_format.knows_tool_format:
        raise ApiError(
            400,
            "The format in which this model calls tools is unknown; leave tools out, or start the server with "
            f"--tool-format, if it is one of {', '.join(TOOL_FORMATS)}.",
            param="tools",
        )
    messages = check_messages(
        [each.model_dump(exclude_unset=True) | {"content": each.content} for each in body.messages]
    )
    tools = [tool.model_dump(exclude_unset=True) for tool in body.tools]
    return messages, body.template_variables() | ({"tools": tools} if tools else {})


def reply_layout(
    body: ChatBody, chat_format: ChatFormat, thinking: Thinking, written: str, *, structured: bool
) -> ReplyLayout:
    """Check the request's tools and its `tool_choice`. `structured` says whether it asks for structured output."""
    functions = [
        Function(name=each.name, parameters=each.parameters, strict=each.strict)
        for each in (tool.function for tool in body.tools)
    ]
    for function in functions:
        check_schema(function.parameters or {})
    choice = body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError(400, "Two tools have the same name; rename one.", param="tools")
    if isinstance(choice, AllowedTools):
        chosen, must_call = choice.allowed_tools.tools, choice.allowed_tools.mode == "required"
    else:
        chosen = [choice] if isinstance(choice, Tool) else [] if choice == "none" else body.tools
        must_call = choice not in ("auto", "none")
    names = {tool.function.name for tool in chosen}
    allowed = [function for function in functions if function.name in names]
    if len(allowed) < max(len(names), must_call):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools; add it.", param="tool_choice")
    if structured and allowed and not (must_call or chat_format.tool_format.opener or chat_format.tool_format.channels):
        message = "This model's calls cannot be told from a structured answer; set tool_choice to none or required."
        raise ApiError(400, message, param="tool_choice")
    if functions and body.ignore_eos:
        raise ApiError(400, "A reply with tools must be able to end; drop ignore_eos.", param="ignore_eos")
    return ReplyLayout(
        thinking=thinking,
        tags=chat_format.tags,
        format=chat_format.tool_format,
        functions=functions,
        callable=allowed,
        must_call=must_call,
        parallel_calls=body.parallel_tool_calls and not isinstance(choice, Tool),
        written=written,
    )
