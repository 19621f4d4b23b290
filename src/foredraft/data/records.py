"""Splits a text, JSON, JSON Lines or CSV file into records. The content decides the format, not the extension."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from foredraft.data.text import CHUNK_BYTES, MAX_BYTES
from foredraft.errors import ForedraftError

Record = tuple[str, object]
"""A record's place in its file, such as "line 3", and its value: a string, a list or a mapping of fields."""

CONVERSATION_FIELDS = ("turns", "messages", "conversations", "conversation")
"""In these fields, a list is one conversation."""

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


def read_records(file: TextIO, path: Path, fields: Collection[str]) -> Iterator[Record]:
    """Yield the file's records. A table's header or a JSON record is recognised because it names one of `fields`.

    The file is read a chunk at a time, unless it is all one JSON value.
    """
    chunks = _chunks(file)
    start, suffix = next(chunks, ""), path.suffix.lower()
    if fenced := _CODE_FENCE.fullmatch(start):  # pasted from a chat or a README
        start = fenced[1]
    chunks = chain([start], chunks)
    lines = (line for chunk in chunks for line in io.StringIO(chunk))
    first = [(number, line.strip()) for number, line in enumerate(start.split("\n"), 1) if line.strip()]
    if _JSON_OPENING.match(start):
        yield from _json_records(path, chunks, fields)
    elif header := _find_header(start, fields, named_as_table=suffix in (".csv", ".tsv")):
        yield from _table_records(path, lines, *header)
    elif suffix in _JSON_SUFFIXES:
        yield from _json_records(path, chunks, fields)
    elif first and (suffix in (".csv", ".tsv") or (len(first) > 1 and all("\t" in line for _, line in first))):
        otherwise = "take out the tabs" if suffix == ".txt" else "use a .txt file with one prompt a line"
        raise ForedraftError(
            f"{path}, line {first[0][0]}: no column is named as the prompt; add a header row that says "
            f"{next(iter(fields))!r}, or {otherwise}"
        )
    else:
        yield from ((f"line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _chunks(file: TextIO) -> Iterator[str]:
    """Yield the file's text from its start, in runs of whole lines."""
    file.seek(0)
    while chunk := file.read(CHUNK_BYTES) + file.readline():
        yield chunk.rstrip("\x1a")  # DOS ends a file with this character.


def _json_values(path: Path, chunks: Iterator[str]) -> Iterator[tuple[int, object]]:
    """Yield each top-level JSON value with the number of its first line. A value may span several lines."""
    decoder = json.JSONDecoder(strict=False)
    text, line, start, end = "", 1, 0, 0
    while gap := _JSON_GAP.match(text, end):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The value may go on in later chunks. Doubling the text each time keeps the cost linear.
            if more := "".join(islice(chunks, 1 + (len(text) - start) // CHUNK_BYTES)):
                text, start, end = text[start:] + more, 0, 0
                continue
            if start == len(text):
                return
            # An unclosed line of JSON Lines is noticed only on the next one.
            bad_line = line + text.count("\n", start, error.pos)
            start_line = "" if bad_line == line else f", in the value that starts on line {line}"
            raise ForedraftError(
                f"{path}, line {bad_line}: not valid JSON ({error.msg}: column {error.colno}{start_line}); "
                "correct it, or use a .txt file with one prompt a line"
            ) from None
        except (RecursionError, ValueError):
            raise ForedraftError(f"{path}, line {line}: a value is too deep or too long; remove it") from None
        yield line, value


def _json_records(path: Path, chunks: Iterator[str], fields: Collection[str]) -> Iterator[Record]:
    values = _json_values(path, chunks)
    if len(firsts := list(islice(values, 2))) != 1:
        yield from ((f"line {line}", value) for line, value in chain(firsts, values))
        return
    line, value = firsts[0]
    while isinstance(value, dict) and not any(field_name(key) in fields for key in value):
        inner = [key for key in value if isinstance(value[key], list) and value[key]]
        inner = inner or [key for key in value if isinstance(value[key], dict)]
        if len(inner) > 1:
            raise ForedraftError(f"{path}, line {line}: the prompts could be in {inner[0]!r} or {inner[1]!r}; keep one")
        if not inner:
            break
        value = value[inner[0]]
    value = _rows_of_columns(value) or value
    if isinstance(value, list) and not (value and isinstance(value[0], dict) and "role" in value[0]):
        yield from ((f"entry {number}", entry) for number, entry in enumerate(value, 1))
    else:
        yield f"line {line}", value


def _rows_of_columns(value: object) -> list[object] | None:
    """Return the rows of an object that holds a table's columns, as datasets and pandas write them."""
    if not isinstance(value, dict) or len(value) < 2 or any(field_name(key) in CONVERSATION_FIELDS for key in value):
        return None
    columns = [
        list(each.values()) if isinstance(each, dict) and all(map(str.isdecimal, each)) else each
        for each in value.values()
    ]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return None
    if any(isinstance(cell, dict) and "role" in cell for column in columns for cell in column):
        return None
    return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]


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
            elif named_as_table or _starts_table(text, above, delimiter, cells):
                return above, delimiter
        if lone and line and not any(delimiter in line for delimiter in _DELIMITERS) and above > lone[0]:
            break
    return lone


def _starts_table(text: str, above: int, delimiter: str, cells: list[str]) -> bool:
    """In a file that is not named as a table, a header needs short names, and mostly rows of its own shape under it."""
    if any(cell.count("_") >= 3 or re.search(r"[.?!]$|:_", cell) for cell in cells):
        return False  # A sentence such as "Define these: prompt, text, token" is not a header.
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(islice(io.StringIO(text), above + 1, None), delimiter=delimiter, skipinitialspace=True)
    rows = [row for row in islice(reader, _HEADER_SEARCH_ROWS) if any(row)]
    titles = sum(bool(line.strip(f" \n{delimiter}")) for line in islice(io.StringIO(text), above))
    alike = sum(len(row) >= len(cells) and not any(row[len(cells) :]) for row in rows)
    return alike > titles and 4 * alike > 3 * len(rows)


def _table_records(path: Path, lines: Iterator[str], above: int, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(islice(lines, above, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        labels = [cell.strip() for cell in next(reader)]
        header = list(map(field_name, labels))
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
                yield f"line {line}", dict(zip(labels, cells + [""] * len(header), strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ForedraftError(
            f'{path}, line {line}: broken quoting ({error}); quote the whole cell, and write "" for a quote inside it'
        ) from None
