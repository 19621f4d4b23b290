"""From a chat request to the conversation that the template gets, and to what the reply may hold."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from foredraft.server.errors import ApiError
from foredraft.server.frames import Layout, Thinking
from foredraft.server.protocol import ChatBody, Message, Tool
from foredraft.server.tool_formats import END_THINK, FORMATS, THINK
from foredraft.text.messages import check_messages
from foredraft.text.tokenizer import Tokenizer

_TOOLS_PROMPT = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\nTo call one, write its name and arguments so:\n{call}"
)


class Dialect:
    """One model's ways with tools and reasoning, as its chat template shows them."""

    def __init__(self, tokenizer: Tokenizer, template: str | None, tool_format: str | None) -> None:
        def mentions(text: str) -> bool:
            return text in template if template is not None else tokenizer.template_mentions(text)

        self._tokenizer = tokenizer
        self._format = FORMATS[tool_format or ("llama3" if mentions("ipython") else "hermes")]
        self._knows_tools = mentions("tools")
        self._knows_developer = mentions("developer")
        self._reasons = mentions(THINK) or mentions(END_THINK)

    def conversation(self, body: ChatBody) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The messages, and the template's variables. A template that knows no tools is given them as text."""
        messages, variables = check_messages(list(map(self._message, body.messages))), body.template_variables()
        tools = [tool.model_dump(exclude_unset=True) for tool in body.tools]
        if self._knows_tools:
            return messages, variables | ({"tools": tools} if tools else {})
        messages = list(map(self._as_text, messages))
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            prompt = _TOOLS_PROMPT.format(tools=listed, call=self._format.write("NAME", {"ARGUMENT": "VALUE"}))
            own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages.insert(0, {"role": "system", "content": "\n\n".join([*own, prompt])})
        return messages, variables

    def layout(self, body: ChatBody, prompt: Sequence[int], *, structured: bool) -> Layout:
        functions, choice = [tool.function for tool in body.tools], body.tool_choice
        if len({function.name for function in functions}) < len(functions):
            raise ApiError(400, "Two tools have the same name; rename one.", param="tools")
        if isinstance(choice, Tool):
            allowed = [function for function in functions if function.name == choice.function.name]
        else:
            allowed = [] if choice == "none" else functions
        if (must_call := choice not in ("auto", "none")) and not allowed:
            raise ApiError(400, "tool_choice asks for a tool that is not in tools; add it.", param="tool_choice")
        if structured and allowed and not (must_call or self._format.opener):
            message = "This model's calls cannot be told from a structured answer; set tool_choice to none or required."
            raise ApiError(400, message, param="tool_choice")
        if functions and body.ignore_eos:
            raise ApiError(400, "A reply with tools must be able to end; drop ignore_eos.", param="ignore_eos")
        return Layout(
            thinking=self._thinking(prompt),
            format=self._format,
            functions=functions,
            callable=allowed,
            must_call=must_call,
            several_calls=body.parallel_tool_calls and not isinstance(choice, Tool),
        )

    def marker_tokens(self, layout: Layout) -> list[int]:
        """Those that the parser must see, even if the tokenizer calls them special."""
        markers = [THINK, END_THINK] if layout.thinking != "never" else []
        markers += [layout.format.opener, layout.format.closer] if layout.callable else []
        return [token for marker in markers if (token := self._tokenizer.token_id(marker)) is not None]

    def _thinking(self, prompt: Sequence[int]) -> Thinking:
        ending = b"".join(map(self._tokenizer.spelling, prompt[-16:])).decode(errors="replace").rstrip()
        if not self._reasons or ending.endswith(END_THINK):
            return "never"
        return "begun" if ending.endswith(THINK) else "may"

    def _message(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = message.model_dump(exclude_unset=True) | {"content": message.content}
        if message.role == "developer" and not self._knows_developer:
            fields["role"] = "system"
        if "reasoning" in fields:
            fields.setdefault("reasoning_content", fields["reasoning"])
        if not message.tool_calls:  # templates ask only whether the key is there
            fields.pop("tool_calls", None)
        for call in fields.get("tool_calls", ()):  # and they want arguments as an object
            function = call["function"]
            function["arguments"] = function.get("arguments") or {}
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"])
        return fields

    def _as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = [self._format.write(function["name"], function["arguments"]) for function in functions]
        return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
