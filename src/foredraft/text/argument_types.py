"""Which values a function's schema allows for one argument. A syntax that does not mark its strings needs to know."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("string", "str"), (str,)),
    **dict.fromkeys(("integer", "int"), (int,)),
    **dict.fromkeys(("number", "float"), (int, float)),
    **dict.fromkeys(("boolean", "bool"), (bool,)),
    **dict.fromkeys(("array", "list"), (list,)),
    **dict.fromkeys(("object", "dict"), (dict,)),
    "null": (type(None),),
}
_EVERY_TYPE = {kind for kinds in _TYPES.values() for kind in kinds}
_COMBINERS = ("anyOf", "oneOf", "allOf")


class Allowed(NamedTuple):
    types: set[type]
    """The types of which any value is allowed."""
    values: list[object]
    """Those of each `enum` and `const`."""

    @property
    def has_strings(self) -> bool:
        return str in self.types or str in map(type, self.values)

    def has(self, value: object) -> bool:
        return type(value) in self.types or self.lists(value)

    def lists(self, value: object) -> bool:
        return any(type(each) is type(value) and each == value for each in self.values)


def allowed_values(root: Mapping[str, Any], key: str) -> Allowed:
    owners = list(_alternatives(root, root))
    declared = [each["properties"][key] for each in owners if key in _mapping(each.get("properties"))]
    others = [[each.get("additionalProperties"), *_mapping(each.get("patternProperties")).values()] for each in owners]
    allowed = Allowed(set(), [])
    for schema in _alternatives(declared or others, root):
        named, values = schema.get("type", []), [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            allowed.values.extend(values)
        elif named:
            for name in named if isinstance(named, list) else [named]:
                allowed.types.update(_TYPES.get(str(name), _EVERY_TYPE))
        allowed.types.update(_TYPES["null"] if schema.get("nullable") else ())
    return allowed if allowed.types or allowed.values else Allowed(_EVERY_TYPE, [])


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _alternatives(start: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schemas in `start`, and all that they combine or refer to."""
    pending, followed = [start], set()
    while pending:
        if isinstance(schema := pending.pop(), list):
            pending += schema
        elif isinstance(schema, Mapping):
            yield schema
            pending += (schema.get(keyword) for keyword in _COMBINERS)
            if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
                followed.add(reference)
                target: object = root
                for step in reference.split("/")[1:]:
                    target = _mapping(target).get(step)
                pending.append(target)
