"""The messages of a chat, which of them the model is still shown, and the file in which they are saved."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from foredraft.data.files import write_bytes
from foredraft.data.prompts import Message
from foredraft.data.text import read_text
from foredraft.errors import ForedraftError
from foredraft.params import check_text

FORMAT = 1
"""The version of the format of a saved conversation."""


@dataclass
class Conversation:
    system: str | None = None
    turns: list[tuple[str, str]] = field(default_factory=list)
    """Each of the user's messages, with its reply."""
    dropped: int = 0
    """How many of the oldest turns no longer fit the context. They are still saved."""

    def messages(self, first_turn: int, question: str | None = None) -> list[Message]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for asked, reply in self.turns[first_turn:]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
        return messages if question is None else [*messages, {"role": "user", "content": question}]

    def make_room(self, question: str, fits: Callable[[list[Message]], bool]) -> int:
        """Drop the older half of the turns until the question fits, and return how many went.

        The model must read again whatever follows a dropped turn, so it is faster to drop many at a time.
        """
        before = self.dropped
        while self.dropped < len(self.turns) and not fits(self.messages(self.dropped, question)):
            self.dropped += (len(self.turns) - self.dropped + 1) // 2
        return self.dropped - before

    def pop(self) -> tuple[str, str]:
        self.dropped = min(self.dropped, len(self.turns) - 1)
        return self.turns.pop()

    def save(self, path: Path) -> None:
        """Only an earlier conversation may be overwritten. Only its author can read a new file."""
        if os.path.exists(path) and not _is_saved(path):
            raise ForedraftError(f"{path} exists and is not a saved conversation; choose another name")
        content = json.dumps({"format": FORMAT, "messages": self.messages(0)}, ensure_ascii=False, indent=1)
        write_bytes(path, check_text("the conversation", content).encode() + b"\n", private=True)

    @classmethod
    def load(cls, path: Path) -> "Conversation":
        foreign = ForedraftError(f"{path} is not a saved conversation; give a file that /save wrote")
        try:
            saved = json.loads(read_text(path))
            if saved["format"] != FORMAT:
                raise ForedraftError(f"{path} is in format {saved['format']!r:.20}; upgrade foredraft to read it")
            roles, texts = ([message[key] for message in saved["messages"]] for key in ("role", "content"))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise foreign from None
        first = roles[:1] == ["system"]
        if roles[first:] != ["user", "assistant"] * ((len(roles) - first) // 2) or {*map(type, texts)} - {str}:
            raise foreign
        check_text(f"a message in {path}", "".join(texts))
        return cls(texts[0] if first else None, list(zip(texts[first::2], texts[first + 1 :: 2], strict=True)))


def _is_saved(path: Path) -> bool:
    """A file with more than `save` writes is another program's, whose other fields saving would lose."""
    try:
        if not (path.is_file() and Conversation.load(path)):
            return False
        saved = json.loads(read_text(path))
    except ForedraftError:
        return False
    return len(saved) == 2 and all(len(message) == 2 for message in saved["messages"])
