"""From prompt files to the questions that the target answers, in an order that the files alone decide."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.data.prompts import Message, read_examples
from foredraft.errors import ForedraftError
from foredraft.text.tokenizer import Tokenizer

_MOST_HELD_OUT = 96
_HELD_OUT_EVERY = 10


def is_held_out(number: int) -> bool:
    """Such an example is only measured on, and always with the target's own reply."""
    return number % _HELD_OUT_EVERY == 0 and number < _HELD_OUT_EVERY * _MOST_HELD_OUT


@dataclass(frozen=True)
class Example:
    conversation: list[Message]
    reply: str | None


@dataclass(frozen=True)
class EncodedExample:
    number: int
    prompt: list[int]
    max_length: int
    reply: list[int] | None = None
    """If the file brought one. The target then only reads it."""


class Examples:
    """Shuffled, and each prompt once, so that those held out for measuring are never trained on."""

    def __init__(self, paths: Sequence[Path], *, own_replies: bool) -> None:
        by_hash = {
            hashlib.sha256(json.dumps(conversation).encode()).digest(): Example(
                conversation, reply if own_replies else None
            )
            for path in paths
            for conversation, reply in read_examples(path)
        }
        self.items = [by_hash[key] for key in sorted(by_hash)]
        if len(self.items) < 2:
            raise ForedraftError("One prompt is too few, since some are held out for measuring; give thousands.")
        digest = hashlib.sha256(b"".join(sorted(by_hash)))
        for example in self.items:
            digest.update(json.dumps(example.reply).encode())
        self.digest = digest.hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Encoder:
    tokenizer: Tokenizer
    max_tokens: int
    max_context: int
    template_kwargs: Mapping[str, Any] | None = None

    def __call__(self, number: int, example: Example) -> EncodedExample | None:
        """None if the prompt leaves the reply no room. A model with no chat template continues the bare text."""
        tokenizer = self.tokenizer
        if tokenizer.has_chat_template:
            prompt = tokenizer.encode_chat(example.conversation, None, self.template_kwargs)
        else:
            prompt = tokenizer.encode("\n\n".join(message["content"] for message in example.conversation))
        room = min(self.max_tokens, self.max_context - len(prompt))
        if room < min(self.max_tokens, 8):
            return None
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        reply = None if example.reply is None else (tokenizer.encode_reply(example.reply) + end)[:room]
        return EncodedExample(number, prompt, len(prompt) + (len(reply) if reply else room), reply)
