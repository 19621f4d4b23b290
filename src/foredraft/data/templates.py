"""Makes a prompt from the columns of a record, as in "Translate into {language}: {text}"."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from foredraft.data.records import field_name
from foredraft.errors import ForedraftError

_MARKS = re.compile(r"\{\{|\}\}|\{([^{}\"\n]+?)(\|)?\}")


class PromptTemplate:
    def __init__(self, parts: Sequence[tuple[str, str | None]], optional: Iterable[str] = ()) -> None:
        """Each part is some text, and the column that follows it if one does."""
        self._parts = parts
        self.columns = [field_name(column) for _, column in parts if column is not None]
        self.optional = set(map(field_name, optional))
        """The columns that may be empty, which the template writes as {title|}."""

    @classmethod
    def parse(cls, template: str) -> "PromptTemplate":
        """Doubled braces stand for one. Braces around a quotation mark, as in an example of JSON, are only text."""
        parts, done = list[tuple[str, str | None]](), 0
        for mark in _MARKS.finditer(template):
            parts.append((template[done : mark.start()] + ("" if mark[1] else mark[0][0]), mark[1]))
            done = mark.end()
        if not any(column for _, column in parts):
            raise ForedraftError("the prompt's template names no column; put one in braces, as in {text}")
        return cls([*parts, (template[done:], None)], (mark[1] for mark in _MARKS.finditer(template) if mark[2]))

    def cells(self, record: object) -> dict[str, str]:
        """Return the text of each column that the template names."""
        fields = {field_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
        if missing := [column for column in self.columns if column not in fields]:
            raise ForedraftError(f"there is no column {missing[0]!r} among {list(fields)[:12]}; name one of those")
        return {column: _cell(fields[column]) for column in self.columns}

    def fill(self, cells: Mapping[str, str]) -> str:
        return "".join(text + ("" if column is None else cells[field_name(column)]) for text, column in self._parts)


def _cell(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
