"""Rewrites a JSON schema so that an object has only the keys that it declares, unless it says that it has others.

JSON Schema allows any further key by default, and a model that is allowed one soon writes one.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from foredraft.sampling.structured.relax import Schema, resolve

_BRANCHES = ("anyOf", "oneOf")
_ALLOWS_OTHERS = {"additionalProperties", "patternProperties", "unevaluatedProperties"}


def with_declared_keys_only(schema: Schema) -> Schema:
    closer = _Closer(schema)
    root: Schema = closer.close(schema)
    while closer.pending:
        name, target, shared = closer.pending.pop()
        root["$defs"] = {**root.get("$defs", {}), name: closer.close(target, shared)}
    return root


class _Closer:
    """A definition may be both a whole object and a part of another, so references lead to closed copies."""

    def __init__(self, original: Schema) -> None:
        self.pending: list[tuple[str, object, frozenset[str] | None]] = []
        self._original = original
        self._copies: dict[tuple[str, frozenset[str] | None], str] = {}

    def close(self, schema: Any, shared: frozenset[str] | None = None) -> Any:
        """Close a schema and those of its members.

        If it is only one part of its object's description, just its members are closed. `shared` then has the keys that
        other parts describe too, whose values no single part may close.
        """
        if not isinstance(schema, dict):
            return schema
        closed = dict(schema)
        if shared is None and not _only_refers(schema):
            parts = list(self._parts(schema, set()))
            declared = Counter(key for part in parts for key in part.get("properties", ()))
            shared = frozenset(key for key, count in declared.items() if count > 1)
            if declared and not any(part.keys() & _ALLOWS_OTHERS or _wants_more(part, len(declared)) for part in parts):
                keys = [*declared, *(key for part in parts for key in part.get("required", ()))]
                closed |= {"properties": dict.fromkeys(keys, True), "additionalProperties": False}
        for keyword, value in schema.items():
            match keyword, value:
                case "properties" | "patternProperties", dict():
                    own = {key: each if key in (shared or ()) else self.close(each) for key, each in value.items()}
                    closed[keyword] = closed[keyword] | own
                case "items" | "additionalProperties", dict():
                    closed[keyword] = self.close(value)
                case "items" | "prefixItems", list():
                    closed[keyword] = list(map(self.close, value))
                case "allOf" | "anyOf" | "oneOf", list():
                    closed[keyword] = [self.close(each, shared) for each in value]
                case "$ref", str() if (target := resolve(self._original, value)) is not None:
                    if (value, shared) not in self._copies:
                        self._copies[value, shared] = f"foredraft-closed-{len(self._copies)}"
                        self.pending.append((self._copies[value, shared], target, shared))
                    closed[keyword] = f"#/$defs/{self._copies[value, shared]}"
        return closed

    def _parts(self, schema: object, followed: set[str]) -> Iterator[Schema]:
        """Yield the schema, and every other that describes the same value."""
        if isinstance(schema, dict):
            yield schema
            for keyword in ("allOf", *_BRANCHES):
                for each in schema.get(keyword, ()):
                    yield from self._parts(each, followed)
            if (reference := schema.get("$ref")) and reference not in followed:
                followed.add(reference)
                yield from self._parts(resolve(self._original, reference), followed)


def _only_refers(schema: Schema) -> bool:
    """Whether the value is wholly described by one other schema, or by one of several."""
    others = len(schema.get("allOf", ())) + len(schema.keys() & {"$ref", *_BRANCHES})
    return others == 1 and not schema.keys() & {"properties", "required", "minProperties", *_ALLOWS_OTHERS}


def _wants_more(schema: Schema, declared: int) -> bool:
    return bool(schema.get("minProperties", 0) > declared)
