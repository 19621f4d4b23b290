"""Turns prompts into tokenized examples, in an order that depends only on their contents."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.data.prompts import Message
from foredraft.errors import ForedraftError
from foredraft.text.tokenizer import Tokenizer

_MOST_HELD_OUT = 96
_HELD_OUT_EVERY = 10


def is_held_out(number: int) -> bool:
    """Returns True if this example is kept for evaluation. Such an example always gets the target's own reply."""
    return number % _HELD_OUT_EVERY == 0 and number < _HELD_OUT_EVERY * _MOST_HELD_OUT


@dataclass(frozen=True)
class Example:
    """A conversation from a prompt file, with the reply that the file gives for it, if any."""

    conversation: list[Message]
    reply: str | None


@dataclass(frozen=True)
class EncodedExample:
    """An example as token ids. `max_length` limits the prompt and the reply together."""

    number: int
    prompt: list[int]
    max_length: int
    reply: list[int] | None = None
    """The reply from the prompt file, which the target only prefills. None if the target must generate one."""


class Examples:
    """The distinct prompts, each with its recorded reply or None, shuffled by their hashes.

    Duplicates are dropped so that a held-out prompt is never trained on. `digest` identifies the set when a run
    resumes.
    """

    def __init__(self, records: Iterable[tuple[list[Message], str | None]], *, own_replies: bool) -> None:
        by_hash = {
            hashlib.sha256(json.dumps(conversation).encode()).digest(): Example(
                conversation, reply if own_replies else None
            )
            for conversation, reply in records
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
    """Tokenizes examples. A model without a chat template continues the bare text."""

    tokenizer: Tokenizer
    max_tokens: int
    max_context: int
    template_kwargs: Mapping[str, Any] | None = None

    def __call__(self, number: int, example: Example) -> EncodedExample | None:
        """Returns the example as token ids, or None if its prompt leaves no room for a reply."""
        tokenizer = self.tokenizer
        if tokenizer.has_chat_template:
            prompt = tokenizer.encode_chat(example.conversation, None, self.template_kwargs)
        else:
            prompt = tokenizer.encode("\n\n".join(message["content"] for message in example.conversation))
        room = min(self.max_tokens, self.max_context - len(prompt))
        if room < min(self.max_tokens, 8):
            return None
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        reply = None if example.reply is None else (tokenizer.encode_answer(example.reply) + end)[:room]
        return EncodedExample(number, prompt, len(prompt) + (len(reply) if reply else room), reply)
