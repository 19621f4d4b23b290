"""Writes Lark rules for a tool's arguments in the syntaxes of `text/call_syntax.py`, which are not JSON."""

import json
import math
import re

from foredraft.sampling.structured.json_rules import LOOSE_FORMATS, Brackets, JsonRules, SchemaWriter
from foredraft.sampling.structured.relax import Schema
from foredraft.sampling.structured.spec import ANYTHING, containing, lark_regex, starting
from foredraft.text.call_syntax import (
    AFTER_GEMMA_STRING,
    GAP,
    GEMMA_KEY,
    GEMMA_QUOTE,
    PYTHON_KEY,
    XML_KEY,
    XML_TAGS,
    Syntax,
)
from foredraft.text.reply_formats import SPACE, any_of


class _CallWriter(SchemaWriter):
    """Models that write these syntaxes also write Python's True, False and None."""

    literals = SchemaWriter.literals | {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}

    def _bare_text(self, schema: Schema, *forbidden: str) -> str:
        """A terminal's body for a string without escapes, in which no pattern of `forbidden` is found.

        The schema's own pattern is enforced only for a strict tool.
        """
        least, most = schema.get("minLength", 0), schema.get("maxLength", math.inf)
        parts = [lark_regex(f"(?s:.{{{least},{'' if most == math.inf else max(least, most)}}})")]
        parts += (f"~({ANYTHING} {starting(pattern)})" for pattern in forbidden)
        if schema.get("format") in LOOSE_FORMATS:
            parts.append(lark_regex(LOOSE_FORMATS[schema["format"]]))
        if self._strict and "pattern" in schema:
            parts.append(lark_regex(_searching(schema["pattern"])))
        self.exact &= least <= most and schema.get("format") in (None, *LOOSE_FORMATS)
        return f"({' & '.join(parts)})"


class GemmaWriter(_CallWriter):
    def _key(self, name: str) -> str:
        bare = f"{self._terminal(json.dumps(name))} | " if re.fullmatch(GEMMA_KEY, name) else ""
        return f"({bare}{self._texts([name])})"

    def _other_key(self, schema: Schema, declared: list[str]) -> str:
        self.exact &= "propertyNames" not in schema
        others = f" & ~{lark_regex(any_of(declared))}" if declared else ""
        quoted = self._quoted(f"({self._text({})}{others})", may_be_empty=True)
        return f"({self._terminal(lark_regex(GEMMA_KEY) + others)} | {quoted})"

    def _patterned_key(self, pattern: str) -> str:
        return self._other_key({}, [])

    def _texts(self, texts: list[str]) -> str:
        return self._quoted(f"({' | '.join(map(json.dumps, texts))})", may_be_empty="" in texts)

    def _string(self, schema: Schema) -> str:
        return self._quoted(self._text(schema), may_be_empty=not schema.get("minLength"))

    def _text(self, schema: Schema) -> str:
        """Where the quote is a token, ordinary tokens may spell it inside a string, unless that looks like its end."""
        after = "" if self._rules.quote_token is None else AFTER_GEMMA_STRING
        return self._bare_text(schema, re.escape(GEMMA_QUOTE) + after)

    def _quoted(self, body: str, *, may_be_empty: bool) -> str:
        if (token := self._rules.quote_token) is None:
            return self._terminal(f"{json.dumps(GEMMA_QUOTE)} {body} {json.dumps(GEMMA_QUOTE)}")
        return f"<[{token}]> {self._terminal(body)}{'?' * may_be_empty} <[{token}]>"


class PythonWriter(_CallWriter):
    """The arguments are keywords in parentheses. Objects inside them have quoted keys."""

    def _root(self, schema: Schema) -> str:
        brackets = Brackets(lark_regex(rf"\({SPACE}"), "COMMA", lark_regex(rf"{SPACE}\)"))
        equals = lark_regex(f"{SPACE}={SPACE}")

        def member(key: str, value: Schema | bool) -> str:
            return f"{self._terminal(f'{key} {equals}')} {self._rule(value)}"

        return self._named_members(schema, brackets, member, PYTHON_KEY)

    def _key(self, name: str) -> str:
        return self._texts([name])

    def _texts(self, texts: list[str]) -> str:
        spellings = {spelled for text in texts for spelled in (repr(text), json.dumps(text, ensure_ascii=False))}
        return self._terminal(" | ".join(map(json.dumps, sorted(spellings))))

    def _string(self, schema: Schema) -> str:
        text = self._bare_text(schema)
        forms = (f"{json.dumps(q)} ({text} & /([^{q}\\\\]|\\\\(?s:.))*/) {json.dumps(q)}" for q in "'\"")
        return self._terminal(" | ".join(forms))


class XmlWriter(_CallWriter):
    """Each argument is an element. It holds a string as it is, and any other value as JSON."""

    tags = XML_TAGS["xml"]

    def _root(self, schema: Schema) -> str:
        def member(key: str, value: Schema | bool) -> str:
            start = lark_regex(GAP + re.escape(self.tags.parameter))
            opening = self._terminal(f"{start} {key} {json.dumps(self.tags.name_end)} {self._padding}")
            return f"{opening} ({' | '.join(self._contents(value))})"

        closing = lark_regex(GAP + re.escape(self.tags.function_end))
        return self._named_members(schema, Brackets("", "", closing), member, XML_KEY)

    @property
    def _padding(self) -> str:
        return f"{json.dumps(self.tags.padding)}?" if self.tags.padding else ""

    def _contents(self, value: Schema | bool) -> list[str]:
        """The ways to write a value together with its closing tag."""
        end, forms = self.tags.parameter_end, []
        for each in self._options(value):
            types = each.get("type", ["string"] if "enum" not in each else [])
            if texts := [text for text in each.get("enum", ()) if isinstance(text, str)]:
                forms.append(
                    self._terminal(f"({' | '.join(map(json.dumps, texts))}) {self._padding} {json.dumps(end)}")
                )
            elif "string" in types:
                forms.append(self._closed_string(each))
            if others := self._without_strings(each):
                forms.append(f"{self._rule(others)} {lark_regex(GAP + re.escape(end))}")
        return forms or self._contents(True)

    def _closed_string(self, schema: Schema) -> str:
        """A string goes on past a closing tag that no element follows, unless its length or its form is limited."""
        end, define = self.tags.parameter_end, self._rules.define
        first = f"{self._bare_text(schema, re.escape(end))} {self._padding} {json.dumps(end)}"
        if schema.keys() & {"maxLength", "format", *["pattern"] * self._strict}:
            return self._terminal(first)
        more = f"(({ANYTHING} & ~{containing(end)}) {json.dumps(end)}) & ~{starting(self.tags.after_value)}"
        return f"{define(first, terminal=True, lazy=True)} {define(more, terminal=True, lazy=True)}*"

    def _options(self, value: Schema | bool, depth: int = 0) -> list[Schema]:
        """The schema's alternatives, none of which has alternatives of its own."""
        schema = self._flattened(value)
        rest = {keyword: each for keyword, each in schema.items() if keyword != "anyOf"}
        if "anyOf" not in schema or depth > 2:
            self.exact &= "anyOf" not in schema
            return [rest]
        return [one for each in schema["anyOf"] for one in self._options({"allOf": [each, rest]}, depth + 1)]

    @staticmethod
    def _without_strings(schema: Schema) -> Schema | None:
        if "enum" in schema:
            values = [each for each in schema["enum"] if not isinstance(each, str)]
            return {"enum": values} if values else None
        types = [kind for kind in schema.get("type", ()) if kind != "string"]
        return schema | {"type": types} if types else None


class AtemWriter(XmlWriter):
    tags = XML_TAGS["atem"]


WRITERS: dict[Syntax, type[SchemaWriter]] = {
    "json": SchemaWriter,
    "xml": XmlWriter,
    "atem": AtemWriter,
    "gemma": GemmaWriter,
    "python": PythonWriter,
}


def add_arguments(rules: JsonRules, syntax: Syntax, schema: Schema, *, strict: bool) -> str | None:
    """Add rules for a `Relaxed` schema and return the first one's name, or None if `strict` cannot be kept."""
    writer = WRITERS[syntax](rules, schema.get("$defs", {}), strict=strict)
    name = writer.write({key: value for key, value in schema.items() if key != "$defs"})
    return name if writer.exact or not strict else None


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal's must match all of it."""
    before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
    return f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}".replace(r"\/", "/")
