"""What a protocol needs in order to write a reply, whole or as server-sent events."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from foredraft.engine.request import Request
from foredraft.results import Piece, Result
from foredraft.server.errors import ApiError, to_json
from foredraft.server.protocols.fields import Json
from foredraft.text.reply_formats import ReplyLayout
from foredraft.text.reply_parser import Part, ReplyParser
from foredraft.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One of a request's samples."""

    request: Request
    method: str
    """The name of the method that decodes it."""
    echo: str = ""
    """The text that goes before the reply."""


@dataclass(kw_only=True)
class Reply:
    """The samples of one HTTP request, and how far they have come."""

    model: str
    tokenizer: Tokenizer
    samples: list[Sample]
    prompt_tokens: int
    layout: ReplyLayout | None = None
    """The parts that a chat reply may have."""
    arrived: float = 0.0
    """When the request did, by `time.perf_counter`."""
    load_seconds: float = 0.0
    """How long it had waited before that, for its model to load."""
    output_tokens: int = 0
    results: dict[int, Result] = field(default_factory=dict)
    """The results so far, by their places in `samples`."""

    @property
    def cached_tokens(self) -> int:
        return sum(result.stats.cached_tokens for result in self.results.values() if result.index == 0)


class Writer(ABC):
    """A stream is `opening`, `events` for every piece in order, and `closing`. Otherwise only `whole` is called."""

    media_type = b"text/event-stream; charset=utf-8"

    def opening(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        """Return what is sent while a stream has nothing to say."""
        return b": keep-alive\n\n"

    @abstractmethod
    def events(self, index: int, piece: Piece) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """Return the last event of a stream that cannot go on."""

    @abstractmethod
    def whole(self) -> Json: ...


class PartReader:
    """Parses the text of one chat sample. A call that a continued message had begun is given whole."""

    def __init__(self, layout: ReplyLayout) -> None:
        self._parser = ReplyParser(layout)
        self._resumed = self._parser.resume(layout.written)

    def read(self, text: str, *, last: bool) -> list[Part]:
        resumed, self._resumed = self._resumed, []
        return [*resumed, *self._parser.feed(text), *(self._parser.finish() if last else ())]


@dataclass
class Block:
    """A run of reasoning, a run of content, or one call, whose text is its arguments."""

    kind: str
    name: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """A call that has not begun or was cut off has none, as has one with a number too large for a float."""
        try:
            return dict(json.loads(json.dumps(json.loads(self.text), allow_nan=False)))
        except (TypeError, ValueError, RecursionError):
            return {}


class BlockWriter(Writer):
    """For the protocols that have one sample, and give it as a list of blocks that each start, grow and end."""

    def __init__(self, reply: Reply) -> None:
        assert reply.layout
        self._reply = reply
        self._reader = PartReader(reply.layout)
        self._blocks: list[Block] = []

    def events(self, index: int, piece: Piece) -> bytes:
        return self._encode(self._read(piece.text, last=piece.result is not None))

    def whole(self) -> Json:
        list(self._read(self._reply.results[0].text, last=True))
        return self._document()

    @abstractmethod
    def _document(self) -> Json:
        """Return the whole reply, as far as it has come."""

    @abstractmethod
    def _started(self, index: int, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _grown(self, index: int, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _ended(self, index: int, block: Block) -> Iterable[Json]: ...

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def _read(self, text: str, *, last: bool) -> Iterator[Json]:
        blocks = self._blocks
        for kind, more in self._reader.read(text, last=last):
            if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
                blocks.append(Block(kind, more if kind == "call" else ""))
                yield from self._ended(len(blocks) - 2, blocks[-2]) if blocks[1:] else ()
                yield from self._started(len(blocks) - 1, blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(more)
                yield from self._grown(len(blocks) - 1, blocks[-1], more)
        if last and blocks:
            yield from self._ended(len(blocks) - 1, blocks[-1])


def event(value: object) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"


def named_event(value: Json) -> bytes:
    return f"event: {value['type']}\n".encode() + event(value)
