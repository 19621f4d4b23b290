"""Keeps text that spells a special token from becoming that token, so that a message cannot forge another turn.

A mark is put inside each such spelling before the template is rendered. The prompt is later cut at the marks, and its
pieces are tokenized apart.
"""

import json
import secrets
from collections.abc import Collection
from typing import Any

CUT = f"FOREDRAFT{secrets.token_hex(8)}"
"""The mark. Nobody can guess it, and no filter of a template changes it."""


def marked(value: Any, names: Collection[str]) -> Any:
    """Return a copy of some plain data in which each of these names holds the mark, wherever a string has it."""
    everything = json.dumps(value, ensure_ascii=False)
    present = [name for name in names if json.dumps(name, ensure_ascii=False)[1:-1] in everything]

    def mark(part: Any) -> Any:
        if isinstance(part, dict):
            return {mark(key): mark(each) for key, each in part.items()}
        if isinstance(part, list):
            return list(map(mark, part))
        for name in present if isinstance(part, str) else ():
            part = part.replace(name, name[0] + CUT + name[1:])
        return part

    return mark(value) if present else value
