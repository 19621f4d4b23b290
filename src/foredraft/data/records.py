"""Splits a text, JSON, JSON Lines or CSV file into records. JSON and tables are known by their content."""

import csv
import io
import json
import re
from collections import Counter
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
_MAX_COLUMNS = 4096
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_OPENING = re.compile(r"""\s*(\[\s*)*(\{\s*(["'}]|\w+\s*:)|\[\s*["\]])""")
_JSON_GAP = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte order marks.


def field_name(label: str) -> str:
    """Normalise a column's or key's name for look-up, so that "Prompt text" matches "prompt_text"."""
    return re.sub(r"[\s_-]+", "_", label.strip().casefold())


def read_records(file: TextIO, path: Path, fields: Collection[str]) -> Iterator[Record]:
    """Yield the file's records. A table's header or a JSON record is recognised because it names one of `fields`.

    The file is read a chunk at a time, unless it is all one JSON value.
    """
    chunks = _chunks(file)
    start, suffix = next(chunks, ""), path.suffix.lower()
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
        yield chunk


def _json_values(path: Path, chunks: Iterator[str]) -> Iterator[tuple[int, object]]:
    """Yield each top-level JSON value with the number of its first line. A value may span several lines."""
    decoder = json.JSONDecoder(strict=False, parse_constant=lambda _: None)  # pandas writes a gap as NaN.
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
    value = _rows_of_columns(value, fields) or value
    if isinstance(value, dict) and not any(field_name(key) in fields for key in value):  # as in {"data": [...]}
        lists = [key for key in value if isinstance(value[key], list) and value[key]]
        if len(lists) > 1:
            raise ForedraftError(f"{path}, line {line}: the prompts could be in {lists[0]!r} or {lists[1]!r}; keep one")
        value = value[lists[0]] if lists else value
    if isinstance(value, list) and not (value and isinstance(value[0], dict) and "role" in value[0]):
        yield from ((f"entry {number}", entry) for number, entry in enumerate(value, 1))
    else:
        yield f"line {line}", value


def _rows_of_columns(value: object, fields: Collection[str]) -> list[object] | None:
    """Return the rows of an object that holds a table's columns, as datasets and pandas write them."""
    if not isinstance(value, dict) or len(value) < 2:
        return None
    if (names := set(map(field_name, value))).isdisjoint(fields) or not names.isdisjoint(CONVERSATION_FIELDS):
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
    """Return the number of lines above a table's header and the table's delimiter, or None if there is no header.

    Only a file that is named as a table may have title rows. In any other, the next row must have the delimiter too.
    """
    numbered = enumerate(islice(io.StringIO(text), _HEADER_SEARCH_ROWS))
    lines, lone = [(above, line) for above, line in numbered if line.strip()], None
    for above, line in lines if named_as_table else lines[:1]:
        for delimiter in _DELIMITERS:
            cells = [field_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if not any(cell in fields for cell in cells):
                continue
            if len(cells) == 1:
                lone = lone or (above, _NO_DELIMITER)
            elif named_as_table or (f"{delimiter} " not in line and any(delimiter in row for _, row in lines[1:2])):
                return above, delimiter
        if lone and above > lone[0] and not any(delimiter in line for delimiter in _DELIMITERS):
            break
    return lone


def _table_records(path: Path, lines: Iterator[str], above: int, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(islice(lines, above, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        labels = [cell.strip() for cell in next(reader)]
        if (width := len(labels)) > _MAX_COLUMNS:
            raise ForedraftError(f"{path}, line {line}: {width} columns are over the limit of {_MAX_COLUMNS}; cut some")
        header = list(map(field_name, labels))
        if twice := next((name for name, count in Counter(header).items() if name and count > 1), None):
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
