"""A checkpoint's tokenizer and chat template."""

import hashlib
import json
import operator
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foredraft.errors import ForedraftError
from foredraft.params import check_text
from foredraft.text.chat_format import ChatFormat
from foredraft.text.chat_template import check_size, described_tools, select_template
from foredraft.text.control_tokens import ControlTokens
from foredraft.text.definition import TokenizerDefinition
from foredraft.text.folder_tokenizer import folder_chat_templates, have_same_tokenizer, read_tokenizer
from foredraft.text.history import normalized, render_history
from foredraft.text.messages import Message, check_messages, plain_data

if TYPE_CHECKING:
    from foredraft.checkpoints.gguf.vocabulary import GgufVocabulary
    from foredraft.models.spec import ModelSpec

# How vocabularies spell raw bytes. SentencePiece has one token for each byte. Byte-level BPE writes a visible Latin-1
# byte as itself and numbers the others from U+0100.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_INVISIBLE_BYTES = [*range(0x00, 0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = dict(enumerate(_INVISIBLE_BYTES, 0x100))
_FROM_LATIN_1 = {byte: character for character, byte in _TO_LATIN_1.items()}
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

# In transformers these are arguments of `apply_chat_template`, and no template can be given them as variables.
_RESERVED_KWARGS = frozenset({"conversation", "messages", "chat_template", "tokenize"})

# A text of more characters is first counted in slices, so that one that is far too long is refused at once.
_SLICE_CHARACTERS = 1 << 15
_TOKENS_ADDED_BY_CUT = 64  # Cutting a text between two slices adds fewer tokens than this.

_SHORTEST_PREAMBLE = 256  # Fewer tokens are read in a moment.
_NOT_IN_PREAMBLE = ("documents", "continue_final_message", "add_generation_prompt")
_UNLIKE_ANY_QUESTION = {"role": "user", "content": "\U0010fffd"}

_chat_format = lru_cache(maxsize=16)(ChatFormat)  # Each remembers what its probes have shown.


class TooLongError(ForedraftError):
    """The prompt does not fit the context."""


class OtherVocabularyError(ForedraftError):
    """A drafter's token ids do not mean what the target's do."""


class Tokenizer:
    """Turns text into token ids and tokens into bytes. Using one changes nothing, so threads can share it."""

    def __init__(self, vocabulary: "Path | GgufVocabulary", name: str) -> None:
        """Load from a model's folder, or from the metadata of its GGUF file. `name` appears in error messages."""
        self.name = name
        self.opening: Sequence[Message] = ()
        """What every conversation begins with. One that has a system message keeps its own."""
        self._source = vocabulary
        try:
            definition = _load(vocabulary, name)
        except ForedraftError:
            raise
        except Exception as error:  # The Rust library raises plain `Exception` for a damaged file.
            remedy = "it needs a complete tokenizer.json" if isinstance(vocabulary, Path) else "download it again"
            raise ForedraftError(f"cannot load the tokenizer of {name} ({_first_line(error)}); {remedy}") from error
        self._backend = definition.backend
        self._backend.no_truncation()
        self._backend.no_padding()
        self._special_tokens = definition.special_tokens
        self._chat_needs_start = definition.chat_needs_start
        self.chat_templates = definition.chat_templates
        """The Jinja source of each of the model's chat templates, by name."""
        check_size(sum(map(len, self.chat_templates.values())), f"the chat template of {name}")
        self._added = self._backend.get_added_tokens_decoder()
        self._spellings: dict[int, tuple[bytes, bool]] = {}
        # Given no files, transformers makes a tokenizer that has nothing but special tokens.
        if all(token_id in self._added for token_id in range(self._backend.get_vocab_size(with_added_tokens=False))):
            raise ForedraftError(f"{name} has no vocabulary; add its tokenizer.json")
        eos_token = self._special_tokens.get("eos_token")
        self.eos_token_id = None if eos_token is None else self.token_id(eos_token)

    @cached_property
    def size(self) -> int:
        """One more than the highest token id. A model's output head may be padded beyond this."""
        return int(max(self._backend.get_vocab().values())) + 1

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Encode a raw prompt, with the start token if the model uses one and the text does not spell it out.

        A text with far more tokens than `limit` is refused. The caller checks the exact number.
        """
        if not check_text("the prompt", text):
            raise ForedraftError("the prompt is empty; give it some text")
        return self._ids(text, limit, add_special_tokens=not self._has_start(text))

    def encode_chat(
        self,
        messages: object,
        template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        limit: int | None = None,
        *,
        parse_special: bool = False,
        tool_format: str | None = None,
    ) -> list[int]:
        """Encode a conversation, ready for the assistant's reply.

        Unless `parse_special` is set, only the template can write control tokens. `tool_format` overrules the format
        of calls that the template shows.
        """
        conversation = self._opened(check_messages(messages))
        variables = _check_template_kwargs(template_kwargs)
        if template is not None:
            check_size(len(check_text("chat_template", template)), "chat_template")
        elif not self.has_chat_template:
            raise ForedraftError(
                f"{self.name} has no chat template; continue raw text with generate (--raw), or pass a chat_template"
            )
        try:
            source = select_template(self.chat_templates, template, with_tools=variables.get("tools") is not None)
            chat_format = self._format_of(source, tool_format)
            control = self.control_tokens(chat_format)
            conversation = [normalized(message, chat_format) for message in conversation]
            variables = plain_data(described_tools(variables))
            if not parse_special:
                conversation, variables = control.mark_messages(conversation), control.mark_variables(variables)
            text = render_history(conversation, self._special_tokens | variables, chat_format)
        except ForedraftError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ForedraftError(
                f"the chat template failed ({_first_line(error)}); change the messages, pass another chat_template, "
                "or continue raw text with generate (--raw)"
            ) from error
        first, *rest = control.split(check_text("the conversation", text))
        tokens = self._ids(first, limit, add_special_tokens=self._chat_needs_start and not self._has_start(first))
        for fragment in rest:
            if limit is not None and len(tokens) + len(rest) > 2 * limit:
                raise _too_long(limit)
            tokens += self.encode_fragment(fragment, limit)
        return tokens

    def preamble_length(
        self,
        prompt: Sequence[int],
        messages: Sequence[Mapping[str, Any]],
        template: str | None,
        template_kwargs: Mapping[str, Any] | None,
        **options: Any,
    ) -> int:
        """How many of a prompt's first tokens would be the same in any chat with its system messages and tools."""
        system = list(takewhile(lambda each: each["role"] in ("system", "developer"), messages))
        variables = {key: value for key, value in (template_kwargs or {}).items() if key not in _NOT_IN_PREAMBLE}
        if len(prompt) < _SHORTEST_PREAMBLE or not (system or self.opening or variables.get("tools")):
            return 0
        try:
            other = self.encode_chat([*system, _UNLIKE_ANY_QUESTION], template, variables, len(prompt), **options)
        except ForedraftError:  # A template may refuse that question and still take the real one.
            return 0
        length = sum(takewhile(bool, map(operator.eq, prompt, other)))
        return length if length >= _SHORTEST_PREAMBLE else 0

    def encode_fragment(self, text: str, limit: int | None = None) -> list[int]:
        """Encode text from the middle of a prompt, before which SentencePiece must not put a space."""
        text, lead = check_text("the prompt", text), self._fragment_lead
        tokens = self._ids("\n" + text, limit) if lead else []
        return tokens[len(lead) :] if lead and tokens[: len(lead)] == lead else self._ids(text, limit)

    def start_tokens(self) -> list[int]:
        """Return the tokens that go before every raw prompt."""
        return self._ids("", None, add_special_tokens=True)

    def added_tokens(self) -> dict[int, str]:
        """Return the name of each special or otherwise added token, by its id."""
        return {token: str(added.content) for token, added in self._added.items()}

    def encode_reply(self, text: str, limit: int | None = None) -> list[int]:
        """Encode text that follows a prompt."""
        return self._ids(check_text("the reply", text), limit)

    def encode_answer(self, text: str) -> list[int]:
        """Encode an assistant's reply that someone has supplied. Its text stays text, as it would in a conversation."""
        control = self.control_tokens(self.chat_format())
        [message] = control.mark_messages([{"role": "assistant", "content": text}])
        first, *rest = control.split(message["content"])
        return self.encode_reply(first) + [token for fragment in rest for token in self.encode_fragment(fragment)]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of some tokens, with the names of special tokens included."""
        return str(self._backend.decode(token_ids, skip_special_tokens=False))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_templates)

    def chat_format(self, template: str | None = None, tool_format: str | None = None) -> ChatFormat:
        """Inspect `template`, or else the model's own."""
        own = self.chat_templates
        return self._format_of(main_template(own) if template is None else own.get(template, template), tool_format)

    def control_tokens(self, chat_format: ChatFormat) -> ControlTokens:
        return ControlTokens(*self._added_names, chat_format)

    def token_id(self, name: str) -> int | None:
        token: int | None = self._backend.token_to_id(name)
        return token

    def token_name(self, token_id: int) -> str | None:
        """Return the token as the vocabulary writes it. One token begins with another if its name does."""
        name: str | None = self._backend.id_to_token(token_id)
        return name

    def vocabulary(self) -> dict[str, int]:
        """Return the id of each token by its name, without the added tokens."""
        return dict(self._backend.get_vocab(with_added_tokens=False))

    def fragment_token(self, fragment: bytes) -> int | None:
        """Return the token that stands for these bytes, which are only part of a character."""
        names = f"<0x{fragment.hex().upper()}>", fragment.decode("latin-1").translate(_FROM_LATIN_1)
        tokens = (token for token in map(self.token_id, names) if token is not None)
        return next((token for token in tokens if self.token_bytes(token) == fragment), None)

    def end_tokens(self, model: "ModelSpec") -> set[int]:
        """Return the tokens that end a reply. Many chat fine-tunes name their end of turn only in the tokenizer."""
        eos = self.eos_token_id
        return {*model.eos_token_ids, *([eos] if eos is not None and eos < model.vocab_size else [])}

    def is_text(self, token_id: int) -> bool:
        """Return False for special tokens, and for the ids that only pad a model's output head."""
        if token_id in self._added:
            return not self._added[token_id].special
        return self._backend.id_to_token(token_id) is not None

    def token_bytes(self, token_id: int, *, opening: bool = False) -> bytes:
        """Return the UTF-8 bytes that a token adds to a text. They may begin or end inside a character.

        SentencePiece writes a space before a text's first word. With `opening`, the token starts a text, and that space
        is left out.
        """
        token = self._backend.id_to_token(token_id)
        if token is None or not self.is_text(token_id):
            return b""
        alone: str = self._backend.decode([token_id])
        if _REPLACEMENT in alone and _REPLACEMENT not in token:
            byte = _BYTE_TOKEN.fullmatch(token)
            return bytes.fromhex(byte[1]) if byte else token.translate(_TO_LATIN_1).encode("latin-1")
        if opening:
            return alone.encode()
        twice: str = self._backend.decode([token_id, token_id])
        return twice[len(alone) :].encode()

    def spelling(self, token_id: int, *, opening: bool = False) -> bytes:
        """Return what `token_bytes` does, except that a special token gives its name."""
        added = self._added.get(token_id)
        return str(added.content).encode() if added and added.special else self.token_bytes(token_id, opening=opening)

    def spelled(self, token_id: int) -> tuple[bytes, bool]:
        """Return `spelling` and `is_text`. They are remembered, since a batch asks for hundreds in each step."""
        if (known := self._spellings.get(token_id)) is None:
            known = self._spellings[token_id] = self.spelling(token_id), self.is_text(token_id)
        return known

    def to_json(self) -> str:
        """Return the whole definition, in the format of tokenizer.json."""
        return str(self._backend.to_str())

    @cached_property
    def digest(self) -> str:
        """A hash of the vocabulary without its added tokens. Trained drafters store it, so it must never change."""
        vocabulary = sorted(self.vocabulary().items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]

    def check_drafter_files(self, vocabulary: "Path | GgufVocabulary", name: str) -> None:
        """Run `check_drafter` on a draft model's tokenizer, which is not loaded if its files equal this one's."""
        own = self._source
        if not (isinstance(own, Path) and isinstance(vocabulary, Path) and have_same_tokenizer(own, vocabulary)):
            self.check_drafter(Tokenizer(vocabulary, name))

    def check_drafter(self, other: "Tokenizer") -> None:
        """Refuse a drafter whose ids mean something else. Added tokens may be more, or have other names."""
        shared = min(self.size, other.size)
        for token_id in range(max(self.size, other.size)):
            ours, theirs = self._backend.id_to_token(token_id), other._backend.id_to_token(token_id)
            trailing = token_id >= shared and (token_id in self._added or token_id in other._added)
            renamed = token_id in self._added and token_id in other._added
            if ours != theirs and not (trailing or renamed):
                raise OtherVocabularyError(
                    f"{other.name} cannot draft for {self.name}: token {token_id} is {_quote(theirs)} in the drafter "
                    f"and {_quote(ours)} in the model; choose a drafter with the same tokenizer"
                )

    @cached_property
    def _added_names(self) -> tuple[list[str], list[str]]:
        """The names of the special tokens, and those of the other added ones."""
        names = self.added_tokens().items()
        return [name for token, name in names if not self.is_text(token)], [
            name for token, name in names if self.is_text(token)
        ]

    @cached_property
    def _fragment_lead(self) -> list[int]:
        """The tokens of a newline at the start of a text, if the tokenizer puts a space there. Otherwise none."""
        tokens = self._ids("\n", None)
        return [] if b"".join(map(self.token_bytes, tokens)) == b"\n" else tokens

    def _opened(self, conversation: list[Message]) -> list[Message]:
        own = list(takewhile(lambda each: each["role"] in ("system", "developer"), conversation))
        opening = [each for each in self.opening if not own or each["role"] != "system"]
        return [*own, *opening, *conversation[len(own) :]]

    def _format_of(self, source: str, tool_format: str | None) -> ChatFormat:
        return _chat_format(
            source, tool_format, *(self._special_tokens.get(f"{end}_token", "") for end in ("bos", "eos"))
        )

    def _has_start(self, text: str) -> bool:
        start = self._special_tokens.get("bos_token")
        return bool(start and text.startswith(start))

    def _ids(self, text: str, limit: int | None, *, add_special_tokens: bool = False) -> list[int]:
        if len(text) <= _SLICE_CHARACTERS or limit is None:
            return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            # Unlike `encode`, `encode_batch` releases the GIL, so the engine keeps running.
            [encoding] = self._backend.encode_batch([text[start : start + _SLICE_CHARACTERS]])
            count += len(encoding) - _TOKENS_ADDED_BY_CUT
            if count > limit:
                raise _too_long(limit)
        return list(self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)


def read_chat_templates(vocabulary: "Path | GgufVocabulary") -> dict[str, str]:
    """A model's chat templates by name, without loading its tokenizer."""
    return folder_chat_templates(vocabulary) if isinstance(vocabulary, Path) else vocabulary.chat_templates


def main_template(templates: Mapping[str, str]) -> str:
    """If a model has a separate template for tools, that one shows the most."""
    return templates.get("tool_use") or templates.get("default") or next(iter(templates.values()), "")


def _too_long(limit: int) -> TooLongError:
    return TooLongError(f"The prompt has more than the {limit} tokens that the context holds; shorten it.")


def _load(vocabulary: "Path | GgufVocabulary", name: str) -> TokenizerDefinition:
    if isinstance(vocabulary, Path):
        return read_tokenizer(vocabulary, name)
    from foredraft.text.gguf_tokenizer import rebuild_tokenizer

    return rebuild_tokenizer(vocabulary, name)


def _check_template_kwargs(kwargs: object) -> dict[str, Any]:
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise ForedraftError("chat_template_kwargs must be a dict from variable names to values")
    if reserved := _RESERVED_KWARGS.intersection(kwargs):
        raise ForedraftError(f"chat_template_kwargs cannot set {min(reserved)}; leave it out")
    return dict(kwargs)


def _quote(token: str | None) -> str:
    return "missing" if token is None else repr(token)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(" .:") or type(error).__name__
