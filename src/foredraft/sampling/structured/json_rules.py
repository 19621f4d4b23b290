"""Writes Lark rules for a tool's arguments, which allow every way of writing a valid call.

llguidance's own JSON grammar fixes the order of the keys and allows few escapes. A model that is held to it drops or
renames an argument that it would have written in another place. Here the keys come in any order, and white space,
escapes and exponents are free. Unlike in JSON Schema, an object has only its declared keys unless it says otherwise.
"""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, ClassVar, NamedTuple

from foredraft.sampling.structured.relax import NUMBER_KEYWORDS, STRING_KEYWORDS, TYPES, Schema
from foredraft.sampling.structured.spec import lark_regex
from foredraft.text.reply_formats import SPACE, any_of

_TRACKED_KEYS = 64  # llguidance gives a rule a parameter of 64 bits, in which we note the keys that have been written.
_EXPONENTS = range(-24, 25)
_HEX = "[0-9a-fA-F]"
_ESCAPED_CHARACTER = (
    rf"u([0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_TERMINALS = {
    "OPEN_OBJECT": rf"\{{{SPACE}",
    "CLOSE_OBJECT": rf"{SPACE}\}}",
    "OPEN_ARRAY": rf"\[{SPACE}",
    "CLOSE_ARRAY": rf"{SPACE}\]",
    "COMMA": f"{SPACE},{SPACE}",
    "COLON": f"{SPACE}:{SPACE}",
    "CHARACTER": rf'[^"\\\x00-\x1F]|\\(["\\/bfnrt]|{_ESCAPED_CHARACTER})',
}
_UNTYPED = [kind for kind in TYPES if kind != "integer"]
_QUOTE = r'"\""'
# llguidance's own formats demand a time zone and forbid escaped slashes. pydantic and zod take such values.
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9](:([0-5][0-9]|60)(\.[0-9]{1,9})?)?([Zz]|[+-][0-2][0-9]:?[0-5][0-9])?"
LOOSE_FORMATS = {
    "time": _TIME,
    "date-time": rf"[0-9]{{4}}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])([Tt ]{_TIME})?",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:({_TERMINALS['CHARACTER']})*",
}


def json_rule(schema: Schema) -> str:
    """Return a rule's body that has llguidance compile the schema."""
    style = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return f"%json {json.dumps(schema | {'x-guidance': style})}"


class JsonRules:
    """Collects the rules of several schemas, which share those that are the same."""

    def __init__(self, quote_token: int | None = None) -> None:
        """`quote_token` is that of `GrammarSpec`."""
        self.quote_token = quote_token
        self.lines = [f"{name}: {lark_regex(pattern)}" for name, pattern in _TERMINALS.items()]
        self._by_body: dict[tuple[str, bool], str] = {}
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"json_{self._count}"

    def define(self, body: str, *, terminal: bool, lazy: bool = False) -> str:
        """Return the name of a rule with this body. A terminal is one regular expression, which is far faster.

        A lazy rule is one too, which ends as soon as it matches.
        """
        if (key := (body, lazy)) not in self._by_body:
            name = self._by_body[key] = self.new_name().upper() if terminal and not lazy else self.new_name()
            self.lines.append(f"{name}{'[lazy]' * lazy}: {body}")
        return self._by_body[key]


class Brackets(NamedTuple):
    """The Lark expressions before, between and after the members of an object."""

    opening: str
    comma: str
    closing: str


class SchemaWriter:
    """Writes the rules of one schema for JSON. The writers of the other syntaxes change how parts are spelled."""

    literals: ClassVar = {"boolean": '"true" | "false"', "null": '"null"'}

    def __init__(self, rules: JsonRules, definitions: Schema, *, strict: bool) -> None:
        self.exact = True
        """False once the rules allow some value that the schema does not."""
        self._rules = rules
        self._definitions = definitions
        self._strict = strict
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Schema | bool]] = []

    def write(self, root: Schema) -> str:
        first = self._root(root)
        while self._pending:
            name, schema = self._pending.pop()
            self._rules.lines.append(f"{name}: {self._value(self._flattened(schema))}")
        return first

    def _root(self, schema: Schema) -> str:
        return self._rule(schema)

    def _rule(self, schema: Schema | bool) -> str:
        """Name the rule of a schema. Its body is written later, so a schema may contain itself."""
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = self._rules.new_name()
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _flattened(self, schema: Schema | bool) -> Schema:
        """Merge what `$ref` and `allOf` name into the schema itself."""
        merged: Schema = {}
        parts, followed = [schema], set()
        for part in parts:
            self.exact &= part is not False
            for keyword, value in () if isinstance(part, bool) else part.items():
                if keyword == "allOf":
                    parts += value
                elif keyword != "$ref":
                    merged[keyword] = self._both(keyword, merged[keyword], value) if keyword in merged else value
                elif value not in followed:
                    followed.add(value)
                    parts.append(self._definitions[value.rpartition("/")[2]])
        declaring = [
            part for part in parts if isinstance(part, dict) and {"properties", "additionalProperties"} & {*part}
        ]
        self.exact &= len(declaring) < 2
        return merged

    def _both(self, keyword: str, first: Any, second: Any) -> Any:
        """Return a value of the keyword that stands for two. Where none is known, the first stands alone."""
        if first == second:
            return first
        if keyword == "properties":
            return first | second | {name: {"allOf": [first[name], second[name]]} for name in first if name in second}
        if keyword == "required":
            return list(dict.fromkeys(first + second))
        if keyword == "anyOf":
            return [{"allOf": [each, {"anyOf": second}]} for each in first]
        if keyword in ("type", "enum") and (shared := [each for each in first if each in second]):
            return shared
        self.exact = False
        return first

    def _value(self, schema: Schema) -> str:
        if "anyOf" in schema:
            rest = {keyword: value for keyword, value in schema.items() if keyword != "anyOf"}
            return " | ".join(self._rule({"allOf": [each, rest]} if rest else each) for each in schema["anyOf"])
        if "enum" in schema:
            return self._enum(schema)
        return " | ".join(self._typed(schema, kind) for kind in schema.get("type", _UNTYPED))

    def _typed(self, schema: Schema, kind: str) -> str:
        if kind in ("number", "integer"):
            return self._number(schema, kind)
        writers = {"object": self._object, "array": self._array, "string": self._string}
        return writers[kind](schema) if kind in writers else self.literals[kind]

    def _enum(self, schema: Schema) -> str:
        texts = [each for each in schema["enum"] if isinstance(each, str)]
        types = schema.get("type", TYPES)
        others = [] if types == ["string"] else [each for each in schema["enum"] if not isinstance(each, str)]
        self.exact &= schema.keys() <= {"enum", "type"} and (not texts or "string" in types)
        forms = [self._texts(texts)] if texts else []
        if others:
            typed = {"type": types} if self._strict else {}
            forms.append(self._rules.define(json_rule({"enum": others, **typed}), terminal=False))
        return " | ".join(forms) or self._string({})

    def _texts(self, texts: list[str]) -> str:
        return self._terminal(" | ".join(map(_spellings, texts)))

    def _object(self, schema: Schema) -> str:
        declared, extra = self._declared(schema)
        patterns = schema.get("patternProperties", {})
        members = [f"{self._key(name)} COLON {self._rule(each)}" for name, each in declared.items()]
        others = [f"{self._patterned_key(key)} COLON {self._rule(each)}" for key, each in patterns.items()]
        if extra is not False:
            others.append(f"{self._other_key(schema, list(declared))} COLON {self._rule(extra)}")
        return self._any_order(schema, Brackets("OPEN_OBJECT", "COMMA", "CLOSE_OBJECT"), members, others)

    def _named_members(
        self, root: Schema, brackets: Brackets, member: Callable[[str, Schema | bool], str], any_key: str
    ) -> str:
        """Name a rule for arguments whose keys are bare. `member` writes one from a key's expression and a schema."""
        schema = self._flattened(root)
        if "anyOf" in schema:
            rest = {keyword: value for keyword, value in schema.items() if keyword != "anyOf"}
            options = [self._flattened({"allOf": [each, rest]}) for each in schema["anyOf"]]
        else:
            options = [schema]
        forms = []
        for option in options:
            declared, extra = self._declared(option)
            members = [member(json.dumps(name), each) for name, each in declared.items()]
            key = lark_regex(any_key) + (f" & ~{lark_regex(any_of(declared))}" if declared else "")
            is_open = extra is not False or "patternProperties" in option
            self.exact &= not {"anyOf", "propertyNames"} & {*option}
            forms.append(self._any_order(option, brackets, members, [member(f"({key})", extra or True)] * is_open))
        return self._rules.define(" | ".join(forms), terminal=False)

    def _declared(self, schema: Schema) -> tuple[dict[str, Schema | bool], Schema | bool]:
        """Return the schemas of an object's own keys, with the required keys first, and that of any other key."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        extra = schema.get("additionalProperties", not properties)
        declared = {name: properties.get(name, extra or True) for name in (*required, *properties)}
        declared = {name: each for name, each in declared.items() if each is not False or name in required}
        unenforced = {"patternProperties", "minProperties", "maxProperties"} & {*schema}
        self.exact &= len(declared) <= _TRACKED_KEYS and not unenforced
        return declared, extra

    def _any_order(self, schema: Schema, brackets: Brackets, members: list[str], others: list[str]) -> str:
        """Allow each of the `members` once, and the `others` any number of times."""
        (opening, comma, closing), required = brackets, len(schema.get("required", []))
        if not members:
            other = f"({' | '.join(others)})"
            return f"{opening} {f'({other} ({comma} {other})*)?' if others else ''} {closing}"
        member, rest = self._rules.new_name(), self._rules.new_name()
        forms = [f"{other} {rest}::_" for other in others]
        for bit, each in enumerate(members):
            once = f"set_bit({bit}) %if bit_clear({bit})" if bit < _TRACKED_KEYS else "_"
            forms.append(f"{each} {rest}::{once}")
        has_room = "" if others or len(members) > _TRACKED_KEYS else f"%if not(is_ones([0:{len(members)}]))"
        is_complete = f"%if is_ones([0:{min(required, _TRACKED_KEYS)}])" if required else ""
        self._rules.lines.append(f"{member}::_ : " + "\n | ".join(forms))
        self._rules.lines.append(f"{rest}::_ : {comma} {member}::_ {has_room}\n | {closing} {is_complete}")
        return f"{opening} {member}::0x0" + ("" if required else f" | {opening} {closing}")

    def _key(self, name: str) -> str:
        return self._terminal(_spellings(name))

    def _patterned_key(self, pattern: str) -> str:
        return self._rule({"type": ["string"], "pattern": pattern})

    def _other_key(self, schema: Schema, declared: list[str]) -> str:
        if declared:
            return self._terminal(f"{self._string({})} & ~({' | '.join(map(self._key, declared))})")
        names = self._flattened(schema.get("propertyNames", True))
        return self._rule(
            {key: names[key] for key in ("enum", *STRING_KEYWORDS) if key in names} | {"type": ["string"]}
        )

    def _array(self, schema: Schema) -> str:
        prefix, items = schema.get("prefixItems", []), schema.get("items", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems", math.inf)
        most = min(most, len(prefix)) if items is False else most
        self.exact &= least <= most
        firsts = list(map(self._rule, (prefix or [items])[: min(most, len(prefix) or 1)]))
        body = _repeated(f"(COMMA {self._rule(items or True)})", least - len(firsts), most - len(firsts))
        for index in reversed(range(len(firsts))):
            body = f"({'COMMA' if index else ''} {firsts[index]} {body}){'' if index < least else '?'}"
        return f"OPEN_ARRAY {body} CLOSE_ARRAY"

    def _string(self, schema: Schema) -> str:
        own = {keyword: schema[keyword] for keyword in STRING_KEYWORDS if keyword in schema}
        if not self._strict and own.get("format") in LOOSE_FORMATS:
            return self._terminal(f"{_QUOTE} {lark_regex(LOOSE_FORMATS[own['format']])} {_QUOTE}")
        if own.keys() & {"pattern", "format"}:
            return self._rules.define(json_rule({"type": "string", **own}), terminal=False)
        least, most = own.get("minLength", 0), own.get("maxLength", math.inf)
        self.exact &= least <= most
        return self._terminal(f"{_QUOTE} {_repeated('CHARACTER', least, most)} {_QUOTE}")

    def _number(self, schema: Schema, kind: str) -> str:
        """llguidance writes integers and bounded numbers without an exponent, so 1e-5 would end as 1."""
        bounds = {keyword: schema[keyword] for keyword in NUMBER_KEYWORDS if keyword in schema}
        # With an exclusive minimum of 0 and a maximum below 1, llguidance lets 0 through.
        above_zero = {"minimum": 1e-15} if bounds.get("exclusiveMinimum") == 0 and "minimum" not in bounds else {}
        forms = [self._rules.define(json_rule({"type": kind, **bounds, **above_zero}), terminal=False)]
        if (bounds or kind == "integer") and "multipleOf" not in bounds:
            for (low, high), exponents in _mantissas(bounds, kind).items():
                mantissa = json_rule({"type": kind, "minimum": low, "maximum": high})
                endings = "|".join(f"-0?{-each}" if each < 0 else rf"\+?0?{each}" for each in exponents)
                forms.append(f"{self._rules.define(mantissa, terminal=False)} {self._terminal(f'/[eE]({endings})/')}")
        return " | ".join(forms)

    def _terminal(self, body: str) -> str:
        return self._rules.define(body, terminal=True)


def _repeated(item: str, least: int, most: float) -> str:
    return f"{item}{{{max(0, min(least, most))},{'' if most == math.inf else most}}}" if most > 0 else ""


def _mantissas(bounds: Schema, kind: str) -> dict[tuple[float, float], list[int]]:
    """Return the ranges of positive mantissas, each with the exponents that keep all of it within the bounds."""
    step, hair = Decimal(1 if kind == "integer" else "0.000001"), Decimal("1e-26")
    given = {keyword: Decimal(str(value)) for keyword, value in bounds.items()}
    ranges: dict[tuple[float, float], list[int]] = {}
    for exponent in _EXPONENTS if kind == "number" else range(_EXPONENTS.stop):
        low, high = Decimal(1), 10 - step
        for keyword, bound in given.items():
            scaled = max(Decimal(-1), min(Decimal(11), bound.scaleb(-exponent)))
            margin = hair if keyword.startswith("exclusive") else 0
            if keyword in ("minimum", "exclusiveMinimum"):
                low = max(low, math.ceil((scaled + margin) / step) * step)
            else:
                high = min(high, math.floor((scaled - margin) / step) * step)
        if low <= high:
            ranges.setdefault((float(low), float(high)), []).append(exponent)
    return ranges


def _spellings(text: str) -> str:
    """Match a JSON string of this text, in which slashes and characters beyond ASCII may be escaped or not."""
    parts = []
    for index, part in enumerate(re.split(r"([^\x00-\x7e]|/)", json.dumps(text, ensure_ascii=False))):
        literal = json.dumps(part, ensure_ascii=part == "\x7f")  # Lark takes that character only as an escape.
        if index % 2:
            escaped = r"\/" if part == "/" else json.dumps(part)[1:-1]
            either_case = re.sub("[a-f]", lambda digit: f"[{digit[0]}{digit[0].upper()}]", re.escape(escaped))
            parts.append(f"({literal} | {lark_regex(either_case)})")
        elif part:
            parts.append(literal)
    return " ".join(parts)
