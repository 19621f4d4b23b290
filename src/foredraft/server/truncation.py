"""Drops the oldest turns of a conversation until it fits, for a request with `truncation: "auto"`."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from foredraft.server.protocols.bodies import Message

_INSTRUCTIONS = ("system", "developer")


def newest_turns(messages: Sequence[Message], fits: Callable[[list[Message]], bool], stride: int) -> list[Message]:
    """Return the longest ending of the conversation that `fits`, or else the shortest one that makes sense.

    System messages stay, a call stays with its results, and a turn that is cut keeps the user's message that began it.
    Cuts lie at least `stride` characters apart, counted from the start. A growing conversation is therefore cut at the
    same place for several turns, which reuse its prefix.
    """
    if fits(list(messages)):
        return list(messages)
    cuts = _cuts(messages, stride)
    first = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(_from(messages, cut)))
    return _from(messages, cuts[first])


def _cuts(messages: Sequence[Message], stride: int) -> list[int]:
    """The indices at which the rest may start: 0, one after each stride, and the latest that is possible."""
    cuts, latest, characters = [0], 0, 0
    for index, message in enumerate(messages):
        if index and _starts_step(messages[index - 1], message):
            latest = index
            if characters >= stride:
                cuts.append(index)
                characters = 0
        characters += len(str(message.model_dump(exclude_unset=True))) * (message.role not in _INSTRUCTIONS)
    return cuts if cuts[-1] == latest else [*cuts, latest]


def _starts_step(previous: Message, message: Message) -> bool:
    """A step starts with the user's message, or with the assistant's next move after the results of its calls."""
    return message.role == "user" or (message.role == "assistant" and previous.role == "tool")


def _from(messages: Sequence[Message], cut: int) -> list[Message]:
    task = max((index for index in range(cut + 1) if messages[index].role == "user"), default=None)
    return [each for index, each in enumerate(messages) if index >= cut or index == task or each.role in _INSTRUCTIONS]
