"""What a chat does with each entry: a message is answered, and a command is run."""

import os
import re
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foredraft.cli.chatting.conversation import Conversation
from foredraft.cli.replies import figures, settings_in_use, show_prefill
from foredraft.cli.terminal import notify
from foredraft.data.prompts import Message
from foredraft.data.text import read_text
from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams
from foredraft.results import Piece, Result

if TYPE_CHECKING:
    from foredraft.runtime.core import Runtime

COMMANDS = {
    "/help": "Show this list",
    "/system TEXT": "Set the system message. Without a text, show it; with - remove it",
    "/read FILE": "Put a text file before your next message",
    "/undo": "Take back the last message and its reply, or a file that /read has added",
    "/retry": "Answer the last message again",
    "/save FILE": "Save the conversation",
    "/load FILE": "Go on with a saved conversation",
    "/reset": "Start again, with the same system message",
    "/exit": "Leave, as Ctrl-D does",
}
KEYS = {
    "Alt-Enter": 'Start a new line, as \\ at the end of a line does, or Enter between """ and """',
    "Up, Ctrl-R": "Find an earlier message",
    "Ctrl-C": "Stop a reply, or clear what you have typed",
}

_COMMAND = re.compile(r"(/[A-Za-z?]+)(?:\s+(.*))?", re.DOTALL)
_REPLY_ROOM = 1024  # Without --max-tokens, old turns make way for a reply of this length, or a quarter of the context.

Show = Callable[[Generator[Piece, None, None], list[str]], Result | None]


class Session:
    def __init__(
        self, runtime: "Runtime", params: SamplingParams, template: dict[str, Any], system: str | None, show: Show
    ) -> None:
        self._runtime, self._params, self._template, self._show = runtime, params, template, show
        self._conversation = Conversation(system)
        self._attached: list[str] = []
        self._unanswered: str | None = None  # This is the last message, if it was stopped before its reply began.
        self._retries = 0

    def enter(self, entry: str, *, typed: bool) -> None:
        """In a pipe, a line that only looks like a command is a message. A person is told of the mistake instead."""
        command = _COMMAND.fullmatch(entry.strip())
        if command and any(command[1] == usage.split()[0] for usage in COMMANDS if usage != "/exit"):
            if command[2] and command[1] in COMMANDS:
                raise ForedraftError(f"{command[1]} takes nothing after it; put your message on a line of its own")
            getattr(self, f"_{command[1][1:]}")(command[2] or "")
        elif command and not command[2] and not typed:
            notify(f"note: there is no command {command[1]}, so it is sent as a message; /help lists the commands")
            self._answer("\n\n".join([*self._attached, entry]))
        elif command and typed and "\n" not in entry:
            notify(f"[there is no command {command[1]}; /help lists them, and /{command[1]} sends it as a message]")
        else:
            is_escaped = typed and entry.startswith("//") and _COMMAND.fullmatch(entry[1:])
            self._answer("\n\n".join([*self._attached, entry[1:] if is_escaped else entry]))

    def _answer(self, question: str, params: SamplingParams | None = None) -> None:
        conversation, reply = self._conversation, list[str]()
        alone = conversation.messages(len(conversation.turns), question)
        self._runtime.encode(alone, **self._template)  # If it cannot fit even alone, nothing is dropped for it.
        if count := conversation.make_room(question, self._fits):
            notify(f"[the context is full, so the model no longer sees the oldest {count} turn{'s' * (count > 1)}]")
        self._attached, self._unanswered = [], question
        messages = conversation.messages(conversation.dropped, question)
        try:
            pieces = self._runtime.stream(messages, params or self._params, **self._template, on_prefill=show_prefill)
            if result := self._show(pieces, reply):
                notify(figures(result, settings_in_use(self._runtime, self._params)))
        finally:
            if reply:
                conversation.turns.append((question, "".join(reply)))
                self._unanswered = None

    def _fits(self, messages: list[Message]) -> bool:
        from foredraft.text.tokenizer import TooLongError

        context = self._runtime.max_context
        try:
            length = len(self._runtime.encode(messages, **self._template))
        except TooLongError:
            return False
        return length + min(self._params.max_tokens or _REPLY_ROOM, context // 4) <= context

    def _help(self, _: str) -> None:
        for usage, meaning in (COMMANDS | KEYS).items():
            notify(f"{usage:14}{meaning}")

    def _system(self, text: str) -> None:
        if text:
            self._conversation.system = None if text == "-" else text
        notify(f"[system message: {self._conversation.system or 'none'}]")

    def _read(self, name: str) -> None:
        text = read_text(path := _path("/read", name))
        attached = [*self._attached, f"{path.name}:\n\n{text.rstrip()}"]
        tokens = self._runtime.encode([{"role": "user", "content": "\n\n".join(attached)}], **self._template)
        self._attached = attached
        notify(f"[{path.name} will go before your next message, which then has about {len(tokens)} tokens]")

    def _undo(self, _: str) -> None:
        if self._attached:
            self._attached.pop()
        elif self._unanswered is None and self._conversation.turns:
            self._conversation.pop()
        elif self._unanswered is None:
            raise ForedraftError("there is nothing to undo")
        self._unanswered = None
        notify("[undone]")

    def _retry(self, _: str) -> None:
        """A fixed seed would give the same reply again, so each try adds one to it."""
        conversation, attached = self._conversation, self._attached
        if self._unanswered is None and not conversation.turns:
            raise ForedraftError("there is no message to answer again")
        last = conversation.pop() if self._unanswered is None else None
        self._retries, count = self._retries + 1, len(conversation.turns)
        seed = None if self._params.seed is None else self._params.seed + self._retries
        try:
            self._answer(last[0] if last else self._unanswered or "", replace(self._params, seed=seed))
        finally:
            self._attached = attached
            if last and len(conversation.turns) == count:
                conversation.turns.append(last)
                self._unanswered = None

    def _save(self, name: str) -> None:
        self._conversation.save(path := _path("/save", name))
        notify(f"[saved in {path}]")

    def _load(self, name: str) -> None:
        self._conversation, self._unanswered = Conversation.load(_path("/load", name)), None
        notify(f"[loaded {len(self._conversation.turns)} turns]")

    def _reset(self, _: str) -> None:
        self._conversation, self._attached, self._unanswered = Conversation(self._conversation.system), [], None
        notify("[new conversation]")


def _path(command: str, name: str) -> Path:
    """A terminal quotes the name of a file that is dragged into it, or puts a backslash before each space."""
    if not name or "\0" in name:
        raise ForedraftError(f"{command} needs a file's name after it")
    return Path(os.path.expanduser(name.strip("'\"").replace("\\ ", " ")))
