"""Reads prompts from the record layouts of common data sets, such as Spec-Bench, ShareGPT and Alpaca."""

import ast
import json
import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TextIO

from foredraft.data.records import CONVERSATION_FIELDS, field_name, read_records
from foredraft.data.templates import PromptTemplate
from foredraft.data.text import open_text
from foredraft.errors import ForedraftError
from foredraft.params import check_text

BUILT_IN = Path(__file__).with_name("built_in_prompts.jsonl")

Message = dict[str, str]

_TRANSCRIPT_FIELDS = ("conversations", "conversation")
# The first rank in which a record has a field supplies its prompt. Two fields of one rank are ambiguous.
_RANKED_FIELDS = (
    CONVERSATION_FIELDS,
    ("prompt", "prompt_text", "user_prompt"),
    ("instruction", "question", "query", "problem"),
    ("text", "input"),
)
_PROMPT_FIELDS = ("prompt", *chain(*_RANKED_FIELDS))  # Messages suggest the first.
_MATERIAL_FIELDS = ("context", "input")
_REPLY_FIELDS = ("reply", "response", "completion", "output")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}


@dataclass(frozen=True)
class Prompt:
    """The user's turns of one conversation. The model replies to each turn before it sees the next."""

    turns: tuple[str, ...]
    system: str | None = None
    category: str | None = None
    history: tuple[Message, ...] = ()
    """Messages that the file puts before the first turn."""

    def opening(self) -> list[Message]:
        """Return the messages to send for the first turn."""
        return self.conversation([])

    def conversation(self, replies: Sequence[str]) -> list[Message]:
        """Return the messages to send for the next turn, given the model's replies to the earlier turns."""
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += [*self.history, {"role": "user", "content": self.turns[0]}]
        for reply, turn in zip(replies, self.turns[1:], strict=False):
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": turn}]
        return messages


class Row(NamedTuple):
    prompt: Prompt
    record: object
    """The JSON value, table row or line that the prompt was read from."""


class PromptFile:
    """Each iteration reads the file from its start. With a `template`, that makes the prompts from the records."""

    def __init__(self, file: TextIO, path: Path, template: PromptTemplate | None) -> None:
        self._file, self._path, self._template = file, path, template
        self._place = ""
        self._has_warned = False

    def __iter__(self) -> Iterator[Row]:
        path, template, count, silent, first_silent = self._path, self._template, 0, 0, ""
        for place, record in read_records(self._file, path, template.columns if template else _PROMPT_FIELDS):
            self._place = place
            with self.placing_errors():
                prompt = _from_template(template, record) if template else _from_record(record)
            if prompt.turns:
                count += 1
                yield Row(prompt, record)
            else:
                silent, first_silent = silent + 1, first_silent or self._place
        if not count:
            raise ForedraftError(f"{path} holds no prompts; write one a line")
        if silent and not self._has_warned:
            self._has_warned = True
            logging.getLogger("foredraft").warning(
                "%s: left out %d conversations in which the user says nothing (first: %s)", path, silent, first_silent
            )

    @contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Begin any error with the place of the latest record."""
        try:
            yield
        except ForedraftError as error:
            raise ForedraftError(f"{self._path}, {self._place}: {error}") from None
        except RecursionError:
            raise ForedraftError(f"{self._path}, {self._place}: a value is too deep; remove it") from None


@contextmanager
def open_prompts(path: str | PathLike[str], template: PromptTemplate | None = None) -> Iterator[PromptFile]:
    """Open a text, JSON Lines, JSON or CSV file. `docs/cli.md` lists the layouts."""
    with open_text(Path(path)) as file:
        yield PromptFile(file, Path(path), template)


def read_prompts(path: str | PathLike[str]) -> list[Prompt]:
    with open_prompts(path) as rows:
        return [row.prompt for row in rows]


def read_examples(path: str | PathLike[str]) -> list[tuple[list[Message], str | None]]:
    """Read a prompt file as training examples: each record's messages, and the reply that it records, if any."""
    examples = []
    with open_prompts(path) as rows:
        for prompt, record in rows:
            with rows.placing_errors():
                examples.append(_example(record, prompt))
    return examples


def sample_prompts(prompts: Sequence[Prompt], count: int, seed: int) -> list[Prompt]:
    """Draw prompts from each category in turn, so that a small sample covers as many categories as it can."""
    groups = by_category(random.Random(seed).sample(prompts, len(prompts)))
    return [prompt for row in zip_longest(*groups) for prompt in row if prompt][:count]


def by_category(prompts: Sequence[Prompt]) -> list[list[Prompt]]:
    """Group the prompts by category, in the order in which the categories first appear."""
    groups = defaultdict(list)
    for prompt in prompts:
        groups[prompt.category].append(prompt)
    return list(groups.values())


def _example(record: object, prompt: Prompt) -> tuple[list[Message], str | None]:
    fields = {field_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    value = next((fields[name] for name in (*CONVERSATION_FIELDS, "prompt") if _filled(fields.get(name))), record)
    if isinstance(value, str) and value.startswith("[") and any(name in fields for name in CONVERSATION_FIELDS):
        value = list_in_cell(value)
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        *earlier, last = map(_message, value)
        if last["role"] == "assistant" and _filled(last["content"]):
            has_system = any(message["role"] == "system" for message in earlier)
            opening = [{"role": "system", "content": prompt.system}] if prompt.system and not has_system else []
            return [*opening, *earlier], last["content"]
    reply = next((fields[name] for name in _REPLY_FIELDS if _filled(fields.get(name))), None)
    match reply:
        case [{"role": _}, *_]:
            reply = _message(reply[0])["content"]
        case int() | float():
            reply = str(reply)
    return prompt.opening(), None if reply is None else _text(reply)


def _from_template(template: PromptTemplate, record: object) -> Prompt:
    """As without a template, only the material beside a prompt may be empty. A totals row is thus refused."""
    cells = template.cells(record)
    for column, text in cells.items():
        if not (_filled(text) or column in template.optional or column in _MATERIAL_FIELDS):
            hint = f", or write {{{column}|}} if that column may be empty" * (len(cells) > 1)
            raise ForedraftError(f"the prompt is empty in the column {column!r}; fill it in or remove the row{hint}")
    return Prompt((_turn(template.fill(cells)),))


def _from_record(record: object) -> Prompt:
    if not isinstance(record, dict):
        return _from_value("prompt", record)
    fields = {field_name(key): value for key, value in record.items()}
    if isinstance(fields.get("body"), dict):  # a line of an OpenAI batch
        return _from_record(fields["body"])
    name = _prompt_field(fields)
    prompt = _from_value(name, fields[name])
    if name not in CONVERSATION_FIELDS and isinstance(fields[name], str):
        prompt = Prompt(("\n\n".join([*prompt.turns, *_material(fields, name)]),))
    system = fields.get("system") or fields.get("system_prompt")
    category = str(fields["category"]).strip() if _filled(fields.get("category")) else None
    return replace(prompt, system=prompt.system or (_text(system) if _filled(system) else None), category=category)


def _prompt_field(fields: Mapping[str, object]) -> str:
    for rank in _RANKED_FIELDS:
        present = [name for name in rank if name in fields]
        filled = [name for name in present if _filled(fields[name])]
        if len(filled) > 1:
            raise ForedraftError(f"either {filled[0]!r} or {filled[1]!r} could be the prompt; rename one to 'prompt'")
        if filled:
            return filled[0]
        if present and rank is not CONVERSATION_FIELDS:
            break
    if any(name in fields for name in _PROMPT_FIELDS):
        raise ForedraftError("the prompt is empty; fill it in or remove it")
    raise ForedraftError(f"no prompt among the fields {list(fields)[:8]}; name one 'prompt'")


def _material(fields: Mapping[str, object], name: str) -> list[str]:
    """Return the texts that an instruction or a question refers to, which are appended to it."""
    values = [fields.get(other) for other in _MATERIAL_FIELDS if other != name]
    match fields.get("instances"):
        case [{"input": value}, *_]:  # Self-Instruct
            values.append(value)
    return [_text(value) for value in values if _filled(value)]


def _from_value(name: str, value: object) -> Prompt:
    if name in CONVERSATION_FIELDS and isinstance(value, str) and value.startswith("["):
        value = list_in_cell(value)
    if not isinstance(value, list):
        return Prompt((_turn(value),))
    if not any(isinstance(item, dict) for item in value):
        return Prompt(tuple(_turn(item) for item in value))
    messages = [_message(item) for item in value]
    system = "\n\n".join(message["content"] for message in messages if message["role"] == "system") or None
    spoken = [message for message in messages if message["role"] != "system"]
    roles = [message["role"] for message in spoken]
    # If the user speaks last, the recorded replies are history. In a transcript the model generates them again.
    if name not in _TRANSCRIPT_FIELDS and "assistant" in roles and roles[-1] == "user":
        return Prompt((_turn(spoken[-1]["content"]),), system, history=tuple(spoken[:-1]))
    turns = [message["content"] for message in spoken if message["role"] == "user"]
    return Prompt(tuple(filter(_filled, turns)), system)


def list_in_cell(cell: str) -> object:
    """Parse a list that a CSV export has written into one cell, as JSON or as a Python literal."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ForedraftError(f"cannot read the list {cell[:40]!r}; write it as JSON")


def _message(item: object) -> Message:
    match item:
        case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
            if field_name(role) not in _ROLES:
                raise ForedraftError(f"the role {role!r} is not supported; use system, user and assistant")
            return {"role": _ROLES[field_name(role)], "content": _text(content)}
    raise ForedraftError(f"{item!r:.60} is not a message; give it 'role' and 'content', or 'from' and 'value'")


def _turn(value: object) -> str:
    if not _filled(value):
        raise ForedraftError("the prompt is empty; fill it in or remove it")
    return _text(value)


def _text(value: object) -> str:
    match value:
        case str():
            return check_text("the text", value)
        case list():
            return "\n".join(_text(part) for part in value)
        case {"text": text}:  # one part of an OpenAI message
            return _text(text)
    raise ForedraftError(f"{value!r:.60} is not text; give a string")


def _filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None
