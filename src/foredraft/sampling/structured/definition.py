"""Writes the grammar that llguidance compiles for a `GrammarSpec`. A hostile one can crash this, so see `vetting`."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, grammar_from

from foredraft.errors import ForedraftError
from foredraft.sampling.structured.call_rules import add_arguments
from foredraft.sampling.structured.declared_keys import with_declared_keys_only
from foredraft.sampling.structured.json_rules import JsonRules, json_rule
from foredraft.sampling.structured.relax import Relaxed, Schema
from foredraft.sampling.structured.spec import ANSWER, GrammarSpec, arguments_rule, unusable
from foredraft.text.call_syntax import Syntax

# Given free white space, a small model can write nothing else until its tokens run out.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_SPACING = {"whitespace_pattern": r"[ \t\r\n]{1,64}"}


def write_definition(spec: GrammarSpec) -> str:
    answer = _structure(spec.structure, _ANY_SPACING if spec.any_spacing else _ONE_LINE) if spec.structure else None
    if spec.frame is None:
        assert answer is not None
        return answer
    rules = JsonRules(spec.quote_token)
    calls = [
        f"{arguments_rule(index)}: {_arguments(rules, spec.syntax, **each)}"
        for index, each in enumerate(spec.functions)
    ]
    grammars = [{"lark_grammar": "\n".join([spec.frame, *calls, *rules.lines])}]
    if answer is not None:
        match json.loads(answer) if answer.lstrip().startswith("{") else None:
            case {"grammars": [dict() as first, *rest]}:
                grammars += [first | {"name": ANSWER}, *rest]
            case _:
                grammars.append({"lark_grammar": answer, "name": ANSWER})
    return json.dumps({"grammars": grammars})


def _structure(structure: Mapping[str, Any], style: Any) -> str:
    if structure["regex"] is not None:
        return grammar_from("regex", structure["regex"])
    if structure["choice"] is not None:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in structure["choice"])
        return grammar_from("lark", "start: CHOICE\nCHOICE: " + " | ".join(choices))
    if structure["grammar"] is not None:
        return grammar_from("grammar", structure["grammar"])
    schema = json.loads(structure["json"] or '{"type": "object"}')
    definition = LLMatcher.grammar_from_json_schema(schema, defaults=style)
    if LLMatcher.validate_grammar(definition):
        if structure["strict"]:
            return definition
        schema, style = Relaxed(schema).schema, style | {"lenient": True}
        definition = LLMatcher.grammar_from_json_schema(schema, defaults=style)
    closed = LLMatcher.grammar_from_json_schema(with_declared_keys_only(schema), defaults=style)
    return definition if LLMatcher.validate_grammar(closed) else closed


def _arguments(rules: JsonRules, syntax: Syntax, name: str, parameters: Schema | None, strict: bool) -> str:
    """Return the body of the rule for a function's arguments, and add the rules that it needs."""
    original: Schema = {**(parameters or {"properties": {}}), "type": "object"}
    relaxed = Relaxed(original)
    if strict and (reason := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(original))):
        if not relaxed.ignored:
            raise unusable(reason, f"the schema of the strict tool {name}")
        raise ForedraftError(
            f"the strict tool {name} has a {relaxed.ignored[0]} that cannot be enforced; remove that, or drop strict"
        )
    if relaxed.schema.get("properties") == {} and "anyOf" not in relaxed.schema:  # The function takes no arguments.
        relaxed.schema.setdefault("additionalProperties", False)
    rule = None if strict and relaxed.ignored else add_arguments(rules, syntax, relaxed.schema, strict=strict)
    if rule is None and syntax != "json":
        raise ForedraftError(
            f"the schema of the strict tool {name} cannot be enforced in this model's format of calls; drop strict"
        )
    return rule or json_rule(original)
