"""Turns a chat request into the conversation that the template gets, and into the layout of the reply."""

import json
from itertools import groupby
from typing import Any

from foredraft.params import check_schema
from foredraft.server.errors import ApiError
from foredraft.server.protocols.bodies import AllowedTools, ChatBody, Tool
from foredraft.server.protocols.bodies import Message as MessageBody
from foredraft.text.chat_format import ChatFormat, parse_arguments, tagged_result
from foredraft.text.control_tokens import ControlTokens
from foredraft.text.messages import Message, check_messages
from foredraft.text.reply_formats import REASONING_TAGS, TOOL_FORMATS, Function, ReplyLayout, Thinking

_TOOLS_PROMPT = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\nTo call one, write its name and arguments so:\n{call}"
)


def conversation(
    body: ChatBody, chat_format: ChatFormat, control: ControlTokens | None = None
) -> tuple[list[Message], dict[str, Any]]:
    """Return the messages and the template's variables. A template that renders no tools is given them as text.

    With `control`, what the client wrote is marked as text, before any markers are added to it here.
    """
    if body.tools and not chat_format.knows_tool_format:
        raise ApiError(
            400,
            "The format in which this model calls tools is unknown; leave tools out, or start the server with "
            f"--tool-format, if it is one of {', '.join(TOOL_FORMATS)}.",
            param="tools",
        )
    messages = list(map(chat_format.with_known_role, check_messages(list(map(_template_message, body.messages)))))
    messages[1:] = (each | {"role": "system"} if each["role"] == "developer" else each for each in messages[1:])
    variables, tools = body.template_variables(), [tool.model_dump(exclude_unset=True) for tool in body.tools]
    if control:
        messages, variables = control.mark_messages(messages), control.mark_variables(variables)
        tools = control.mark_variables({"tools": tools})["tools"]
    if chat_format.renders_tools:
        messages = [chat_format.with_tagged_result(chat_format.with_rendered_calls(each)) for each in messages]
        variables |= {"tools": tools} if tools else {}
    else:
        messages = _with_tools_as_text(messages, tools, chat_format)
    return _with_rendered_system(messages, chat_format), variables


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
        tags=chat_format.tags or REASONING_TAGS[0],
        format=chat_format.tool_format,
        functions=functions,
        callable=allowed,
        must_call=must_call,
        parallel_calls=body.parallel_tool_calls and not isinstance(choice, Tool),
        written=written,
    )


def _template_message(message: MessageBody) -> Message:
    fields: Message = message.model_dump(exclude_unset=True) | {"content": message.content}
    if not message.tool_calls:  # Some templates ask only whether the key is present.
        fields.pop("tool_calls", None)
    for call in fields.get("tool_calls", ()):
        call["function"]["arguments"] = parse_arguments(call["function"].get("arguments"))
    return fields


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]], chat_format: ChatFormat) -> list[Message]:
    """List the tools in the system message, write calls as content, and give each run of results as the user's."""
    result: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (tagged_result(message["content"]) for message in run)
            result.append({"role": "user", "content": "\n".join(results)})
        else:
            result += map(chat_format.inline_tool_calls, run)
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = chat_format.tool_format.write([("NAME", {"ARGUMENT": "VALUE"})])
        system = [result.pop(0)["content"]] if result[0]["role"] == "system" else []
        system.append(_TOOLS_PROMPT.format(tools=listed, call=example))
        result.insert(0, {"role": "system", "content": "\n\n".join(system)})
    return result


def _with_rendered_system(messages: list[Message], chat_format: ChatFormat) -> list[Message]:
    """Join the system messages that the template would drop or refuse to a neighbour that it renders."""
    has_later = any(message["role"] == "system" for message in messages[1:])
    first_is_rendered = messages[0]["role"] != "system" or chat_format.renders_system
    if first_is_rendered and (not has_later or chat_format.renders_later_system):
        return messages
    result: list[Message] = []
    for is_spoken, run in groupby(messages, lambda message: message["role"] in ("system", "user")):
        spoken = list(run)
        if not is_spoken or all(message["role"] == "user" for message in spoken):
            result += spoken
            continue
        first_user = next((index for index, each in enumerate(spoken) if each["role"] == "user"), len(spoken))
        cut = first_user if not result and chat_format.renders_system else 0
        for role, joined in (("system", spoken[:cut]), ("user", spoken[cut:])):
            result += [{"role": role, "content": "\n\n".join(each["content"] for each in joined)}] if joined else []
    return result
