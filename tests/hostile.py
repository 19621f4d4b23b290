"""Grammars that take llguidance down."""

CHAINED_REFERENCES = {
    "$ref": "#/$defs/d0",
    "$defs": {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(1000)} | {"d1000": {}},
}
CHAINED_RULES = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(20_000)) + 'r20000: "a"'
OPTIONAL_LETTERS = "a?" * 100_000
