"""Builds a chat completion's messages for the protocols that give a conversation as a list of blocks or items."""

from foredraft.server.protocols.fields import Json


class Transcript:
    """The assistant's consecutive reasoning, text and calls make up one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def messages(self) -> list[Json]:
        return [
            message | {"reasoning": "\n".join(message["reasoning"])} if "reasoning" in message else message
            for message in self._messages
        ]

    def say(self, role: object, parts: list[Json], *, joins: bool = True) -> None:
        """With `joins`, the parts go into the last message if it has this role."""
        self._last(role, joins=joins)["content"] += parts

    def think(self, text: str) -> None:
        if text:
            self._last("assistant").setdefault("reasoning", []).append(text)

    def call(self, call_id: object, name: str, arguments: object) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._last("assistant").setdefault("tool_calls", []).append(call)

    def result(self, call_id: object, text: str) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _last(self, role: object, *, joins: bool = True) -> Json:
        if not (joins and self._messages and self._messages[-1]["role"] == role):
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]
