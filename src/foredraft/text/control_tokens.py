"""Keeps text that spells a control token from becoming that token, so that a message cannot forge another turn.

Before the template is rendered, a mark is put after every character of the messages at which such a spelling could
begin. The prompt is then cut at those marks that do lie inside one, and its pieces are tokenized apart. Judging the
finished prompt also catches a spelling that the template has joined from parts.
"""

import re
from collections.abc import Collection
from itertools import accumulate, pairwise
from typing import Any

from foredraft.text.chat_format import ChatFormat
from foredraft.text.messages import MARK, ROLES, Message
from foredraft.text.reply_formats import MARKERS, REASONING_TAGS, RESULT_TAGS, any_of

_Starts = dict[str, re.Pattern[str]]
"""For each first character of a name, a pattern that matches that character where it is to be marked."""

_BRACKETS = "<["  # These are marked whatever follows, since a template may drop or join what does.
_BRACKETED = re.compile(r"<[^<>]{1,64}>|\[[^][<]{1,64}\]")
# Templates often build these names from parts, as in '<|' + role + '|>'. DeepSeek's bars are full-width.
_BARRED = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>")
# SmolLM3's template deletes its switches, `/think` and `/no_think`, even from inside a tag or a path.
_LIKE_A_SWITCH = re.compile(r"/(?=(?:no_)?think(?:[\w>]|[./-]\w))")
_BEFORE_MENTION = (" ", "`", "'", '"')


class ControlTokens:
    """The tokens that give one chat format its structure."""

    def __init__(self, special: Collection[str], added: Collection[str], chat_format: ChatFormat) -> None:
        """Files differ in which of the `added` tokens they call `special`, so every marker among them counts."""
        # A template's source is searched too, since no probe reaches every branch that may write a marker.
        written = {*_BRACKETED.findall(chat_format.template), *MARKERS}
        self._names = {*special} | {name for name in added if name in written or _BARRED.fullmatch(name)}
        # Templates search the user's messages for these, which may be plain text to the model.
        self._in_text = {"/": _LIKE_A_SWITCH} | self._starts({*RESULT_TAGS} - self._names)
        # Harmony's markers begin and end whole messages. Its replies come back with think tags in their place.
        form = chat_format.tool_format
        self._thoughts = [REASONING_TAGS[0], *([chat_format.tags] if chat_format.tags and not form.channels else [])]
        self._in_reply = self._starts({*(() if form.channels else form.markers), *_paired_tags(added)})

    def mark_messages(self, messages: list[Message]) -> list[Message]:
        """The content of the model's own turns keeps the markers of its reasoning and of its calls."""
        return [
            _marked(message, self._in_text)
            | ({"content": self._marked_reply(message)} if message["role"] == "assistant" else {})
            for message in messages
        ]

    def mark_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """A variable such as `eos_token` is there to name a token. All others are text."""
        return {
            name: value if name.endswith("_token") else _marked(value, self._in_text)
            for name, value in variables.items()
        }

    def split(self, prompt: str) -> list[str]:
        """Remove the marks from a rendered prompt, and cut it wherever one was inside a control token's name."""
        parts = prompt.split(MARK)
        text = "".join(parts)
        if len(parts) == 1 or not (present := [name for name in self._names if name in text]):
            return [text]
        starts = {found.start() for found in re.finditer(f"(?={any_of(present)})", text)}
        cuts = [end for end in accumulate(map(len, parts[:-1])) if end - 1 in starts]
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]

    def _marked_reply(self, message: Message) -> str:
        """Reasoning comes first, and the prompt may have opened it. Its tags anywhere else are only mentioned.

        Templates cut a reply at such a tag, which would lose the text before it.
        """
        content = message["content"]
        for tags in self._thoughts:
            thought, closer, answer = content.partition(tags.closer)
            space, opener, rest = thought.partition(tags.opener)
            if opener and not space.strip():
                return f"{space}{opener}{closer.join(_marked([rest, answer], self._in_reply))}"
            if closer and not (opener or message.get("reasoning_content") or thought.endswith(_BEFORE_MENTION)):
                return str(closer.join(_marked([thought, answer], self._in_reply)))
        return str(_marked(content, self._in_reply))

    def _starts(self, allowed: Collection[str]) -> _Starts:
        """Match each character at which a name may begin, unless one of the `allowed` texts does."""
        starts = {}
        for first in sorted({name[0] for name in self._names}):
            names, others = (
                [text[1:] for text in sorted(texts) if text[0] == first] for texts in (self._names, allowed)
            )
            wanted = "" if first in _BRACKETS else f"(?={any_of(names)})"
            starts[first] = re.compile(re.escape(first) + wanted + (f"(?!{any_of(others)})" if others else ""))
        return starts


def _paired_tags(added: Collection[str]) -> list[str]:
    """The tags, such as SmolLM3's `<code>` and `</code>`, that a model may write around a part of its reply."""
    of_others = {RESULT_TAGS.closer, REASONING_TAGS[0].closer, *(f"</{role}>" for role in ROLES)}
    closers = (name for name in added if name.startswith("</") and name not in of_others)
    return [tag for closer in closers for tag in (closer.replace("/", "", 1), closer)]


def _marked(value: Any, starts: _Starts) -> Any:
    """Return a copy of some plain data, with the mark after each match in each of its strings."""
    if isinstance(value, dict):
        return {_marked(key, starts): _marked(each, starts) for key, each in value.items()}
    if isinstance(value, list):
        return [_marked(each, starts) for each in value]
    for first, pattern in starts.items() if isinstance(value, str) else ():
        value = (first + MARK).join(pattern.split(value))
    return value
