"""Splits a text, JSON, JSON Lines or CSV file into records. The content decides the format, not the extension."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from foredraft.data.text import MAX_BYTES, read_text
from foredraft.errors import ForedraftError

Record = tuple[str, object]
"""A record's place in its file, such as "line 3", and its value: a string, a list or a mapping of fields."""

_HEADER_SEARCH_ROWS = 20
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_OPENING = re.compile(r"""\s*(\[\s*)*(\{\s*(["'}]|\w+\s*:)|\[\s*["\]])""")
_JSON_GAP = re.compile(r"(?:[\s,\ufeff]|(?://|#).*)*")
_CODE_FENCE = re.compile(r"\s*```\w*(?=\n)(.*)\n```\s*", re.DOTALL)


def field_name(label: str) -> str:
    """Normalise a column's or key's name for look-up, so that "Prompt text" matches "prompt_text"."""
    return re.sub(r"[\s_-]+", "_", label.strip().casefold())


def read_records(path: Path, fields: Collection[str]) -> Iterator[Record]:
    """Yield the file's records. A table's header or a JSON record is recognised because it names one of `fields`."""
    text = read_text(path).rstrip("\x1a")  # DOS ends a file with this character.
    if fenced := _CODE_FENCE.fullmatch(text):  # pasted from a chat or a README
        text = fenced[1]
    suffix = path.suffix.lower()
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if _JSON_OPENING.match(text):
        yield from _json_records(path, text, fields)
    elif header := _find_header(text, fields, named_as_table=suffix in (".csv", ".tsv")):
        yield from _table_records(path, text, *header)
    elif suffix in _JSON_SUFFIXES:
        yield from _json_records(path, text, fields)
    elif lines and (suffix in (".csv", ".tsv") or (len(lines) > 1 and all("\t" in line for _, line in lines))):
        raise ForedraftError(
            f"{path}, line {lines[0][0]}: no column is named as the prompt; "
            "add a header row that says 'prompt', or use a .txt file with one prompt a line"
        )
    else:
        yield from ((f"line {number}", line) for number, line in lines)


def _json_values(path: Path, text: str) -> Iterator[tuple[int, object]]:
    """Yield each top-level JSON value with the number of its first line. A value may span several lines."""
    decoder = json.JSONDecoder(strict=False)
    line, start, end = 1, 0, 0
    while (gap := _JSON_GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An unclosed line of JSON Lines is noticed only on the next one.
            start_line = "" if error.lineno == line else f", in the value that starts on line {line}"
            raise ForedraftError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg}: column {error.colno}{start_line}); "
                "correct it, or use a .txt file with one prompt a line"
            ) from None
        except (RecursionError, ValueError):
            raise ForedraftError(f"{path}, line {line}: a value is too deep or too long; remove it") from None
        yield line, value


def _json_records(path: Path, text: str, fields: Collection[str]) -> Iterator[Record]:
    values = list(_json_values(path, text))
    if len(values) != 1:
        yield from ((f"line {line}", value) for line, value in values)
        return
    line, value = values[0]
    while isinstance(value, dict) and not any(field_name(key) in fields for key in value):
        inner = [key for key in value if isinstance(value[key], list) and value[key]]
        inner = inner or [key for key in value if isinstance(value[key], dict)]
        if len(inner) > 1:
            raise ForedraftError(f"{path}, line {line}: the prompts could be in {inner[0]!r} or {inner[1]!r}; keep one")
        if not inner:
            break
        value = value[inner[0]]
    if isinstance(value, list) and not (value and isinstance(value[0], dict) and "role" in value[0]):
        yield from ((f"entry {number}", entry) for number, entry in enumerate(value, 1))
    else:
        yield f"line {line}", value


def _find_header(text: str, fields: Collection[str], *, named_as_table: bool) -> tuple[int, str] | None:
    """Return the number of lines above a table's header and the table's delimiter, or None if there is no header."""
    lines = [line.rstrip("\n") for line in islice(io.StringIO(text), _HEADER_SEARCH_ROWS)]
    lone = None
    for above, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = [field_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if not any(cell in fields for cell in cells):
                continue
            if len(cells) == 1:
                if lone is None and (named_as_table or not any(lines[:above])):
                    lone = above, _NO_DELIMITER
            # A sentence such as "Define these: prompt, text, token" is not a header.
            elif named_as_table or all(cell.count("_") < 3 and not re.search(r"[.?!]$|:_", cell) for cell in cells):
                return above, delimiter
        if lone and line and not any(delimiter in line for delimiter in _DELIMITERS) and above > lone[0]:
            break
    return lone


def _table_records(path: Path, text: str, above: int, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(islice(io.StringIO(text), above, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        header = [field_name(cell) for cell in next(reader)]
        if twice := next((name for name in header if name and header.count(name) > 1), None):
            raise ForedraftError(f"{path}, line {line}: two columns are named {twice!r}; rename one")
        line = above + reader.line_num + 1
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise ForedraftError(
                    f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}; "
                    f"put double quotes round text that contains {delimiter!r}"
                )
            if any(cells) and [field_name(cell) for cell in cells] != header:
                yield f"line {line}", dict(zip(header, cells + [""] * len(header), strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ForedraftError(
            f'{path}, line {line}: broken quoting ({error}); quote the whole cell, and write "" for a quote inside it'
        ) from None
