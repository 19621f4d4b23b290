"""The Markdown that the terminal shows: CommonMark with tables, less the rules that eat formulas and paths.

Nothing is decoded, so a reply without control characters cannot come to have any.
"""

import re
from collections.abc import Callable

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

_BlockRule = Callable[[StateBlock, int, int, bool], bool]

# Emphasis begins before a word and ends after one, so x**2 + y**2, (a+b)*(c+d)*(e) and src/*/*.py have none.
_EMPHASIS = re.compile(r"(?<![^\s(\[])(\*\*?)(?=[^\W_])([^*`\n]{0,300}[^*`\s/\\^_(])\1(?![\w(*\\]|\.\w)")
# "+ 456", "42.", ">>> x" and ">= 5" begin no block.
_BLOCK_STARTS = {"list": re.compile(r"([-*]|\d+\.)\s+\S"), "blockquote": re.compile(r">\s+\S")}


def _emphasis(state: StateInline, silent: bool) -> bool:
    if not (found := _EMPHASIS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        tag = "strong" if found[1] == "**" else "em"
        state.push(f"{tag}_open", tag, 1)
        state.push("text", "", 0).content = found[2]
        state.push(f"{tag}_close", tag, -1)
    state.pos = found.end()
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def _starting_with(start: re.Pattern[str], rule: _BlockRule) -> _BlockRule:
    def narrowed(state: StateBlock, first: int, end: int, silent: bool) -> bool:
        return bool(start.match(_line(state, first))) and rule(state, first, end, silent)

    return narrowed


def _table(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A table would drop the cells beyond its header's, so one with a pipe in a cell stays text."""
    if not rules_block.table(state, first, end, True):
        return False
    last = next((number for number in range(first, end) if state.isEmpty(number)), end)
    header, *rows = (_line(state, number).strip().strip("|").count("|") for number in range(first, last))
    return max(rows) <= header and rules_block.table(state, first, end, silent)


# Rich would hide HTML, and with it a model's <think> section, so HTML is left as text.
PARSER = MarkdownIt("commonmark", {"html": False}).enable("table")
PARSER.disable(["escape", "entity", "emphasis", "link", "autolink", "image", "reference", "lheading"])
PARSER.inline.ruler.after("backticks", "narrow_emphasis", _emphasis)
PARSER.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})
for _name, _rule in (("list", rules_block.list_block), ("blockquote", rules_block.blockquote)):
    _ends = ["paragraph", "reference", "blockquote", *["list"] * (_name == "blockquote")]
    PARSER.block.ruler.at(_name, _starting_with(_BLOCK_STARTS[_name], _rule), {"alt": _ends})
