// The Markdown that the page reads: markdown-it's CommonMark with tables, less the rules that eat formulas and paths.
// Where a mark could be either formatting or content, it is content.

import MarkdownIt from "./markdown-it.min.js";

export const parser = new MarkdownIt({ html: false }).disable([
  "escape", // C:\Users\_tmp\*.txt and \(x\) keep their backslashes.
  "entity", // &lt; stays as it was written.
  "newline", // A paragraph keeps its line breaks and its indentation.
  "lheading", // The line under a sum does not make it a heading.
  "reference", // "[1]: https://..." would vanish.
  "image", // An image is then a link, and nothing is fetched.
]);
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url); // a[i](x) is no link either.
parser.normalizeLinkText = (text) => text;

const lineOf = (state, line) => state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]);

/** Replaces a block rule by what `change` makes of it. */
function wrap(name, change) {
  const { fn, alt } = parser.block.ruler.__rules__.find((rule) => rule.name === name);
  parser.block.ruler.at(name, change(fn), { alt });
}

// "+ 456", "42.", ">>> x", ">= 5" and a lone "#" begin no block.
const BLOCK_STARTS = { list: /^([-*]|\d+[.)])\s+\S/, blockquote: /^>\s+\S/, heading: /^#+\s+[^\s#]/ };
const MOST_LEVELS = 40; // markdown-it drops what is nested 100 levels deep.
for (const [name, start] of Object.entries(BLOCK_STARTS)) {
  wrap(name, (rule) => (state, line, ...rest) =>
    state.level < MOST_LEVELS && start.test(lineOf(state, line)) && rule(state, line, ...rest));
}

// Emphasis begins before a word and ends after one, so x**2 + y**2, (a+b)*(c+d)*(e) and src/*/*.py have none.
// Underscores never mark it, because of __init__. Chinese and Japanese have no spaces, so there ** may touch a letter.
const UNSPACED = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\uff00-\uffef]/gu;
const NEARBY = 8; // This many characters on each side of a mark decide.

function opens(before, mark, after) {
  const isWordStart = /(^|[\s—–])[(["'“‘«*~]*$/.test(before);
  const isOperator = /[\d)] $/.test(before) && /^[\d(]/.test(after) && mark === "*"; // 2 *(a+b)* 3
  const isWordNext = mark === "*" ? /^[^\s./\\,)\]=_?+]/.test(after) : /^([^\s/,)\]]|\/\w)/.test(after); // *.txt, **/*.py
  return isWordStart && isWordNext && !isOperator;
}

function closes(before, after) {
  const isWordEnd = /[^\s/\\(^_]$/.test(before) && !/[\s*^(]\.$/.test(before); // src/*, x^*, .*
  return isWordEnd && !/^([\p{L}\p{N}(\\_]|\.\w|-\d)/u.test(after);
}

parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const { length } = super.scanDelims(start, canSplitWord);
    const end = start + length;
    const mark = this.src.slice(start, end);
    const [before, after] = [this.src.slice(Math.max(0, start - NEARBY), start), this.src.slice(end, end + NEARBY)];
    const spaced = (text) => (length > 1 ? text.replace(UNSPACED, " ") : text);
    const isQuoted = /["']$/.test(before) && after[0] === before.at(-1); // "*"
    if (mark[0] === "_" || isQuoted) return { length, can_open: false, can_close: false };
    return { length, can_open: opens(spaced(before), mark, after), can_close: closes(before, spaced(after)) };
  }
};

// Half of a ** does not pair with a *, as it would in "**kwargs and A* search".
parser.inline.ruler2.after("balance_pairs", "equal_marks", (state) => {
  for (const marks of [state.delimiters, ...state.tokens_meta.map((meta) => meta?.delimiters ?? [])]) {
    for (const mark of marks) if (mark.length + marks[mark.end]?.length === 3) mark.end = -1;
  }
});

// TeX is shown as it was written. As in Pandoc, "$5 or $6" is not TeX. The bounds keep a search for the end short.
const TEX = /\$\$[^`]{1,999}?\$\$|\$(?!\s)[^$`\n]{0,300}[^$`\s]\$(?!\d)|\\\([^`]{1,999}?\\\)|\\\[[^`]{1,999}?\\\]/y;

parser.inline.ruler.before("emphasis", "tex", (state, silent) => {
  TEX.lastIndex = state.pos;
  const [formula] = TEX.exec(state.src) ?? [];
  if (!formula || state.pos + formula.length > state.posMax) return false;
  if (!silent) state.pending += formula;
  state.pos += formula.length;
  return true;
});

const MOST_FORMULA_LINES = 100;

// A displayed formula is one paragraph, even if a line of it begins with "- " or "> ".
parser.block.ruler.before("table", "tex", (state, first, end, silent) => {
  const closer = { $$: "$$", "\\[": "\\]" }[lineOf(state, first).slice(0, 2)];
  if (!closer || lineOf(state, first).includes(closer, 2) || state.sCount[first] - state.blkIndent >= 4) return false;
  for (let line = first + 1; line < Math.min(end, first + MOST_FORMULA_LINES) && !state.isEmpty(line); line++) {
    if (!lineOf(state, line).includes(closer)) continue;
    if (silent) return true;
    state.line = line + 1;
    const content = state.getLines(first, state.line, state.blkIndent, false);
    state.push("paragraph_open", "p", 1).map = [first, state.line];
    state.push("text", "", 0).content = content;
    state.push("paragraph_close", "p", -1);
    return true;
  }
  return false;
}, { alt: ["paragraph"] });

const CODE = /(?<ticks>`+)[^`].{0,999}?\k<ticks>/;
const PIPES = new RegExp(`${TEX.source}|${CODE.source}|\\\\?\\|`, "g");
const TEX_OR_ESCAPED_PIPE = new RegExp(`(${TEX.source})|\\\\\\|`, "g");

/** Splits a table's row into at most `count` cells. A pipe in code or TeX is content, and so is each pipe too many. */
function cellsOf(row, count) {
  const pipes = [...row.matchAll(PIPES)].filter(([text]) => text === "|").map(({ index }) => index);
  const start = pipes[0] === 0 ? pipes.shift() : -1;
  const end = pipes.at(-1) === row.length - 1 ? pipes.pop() : row.length;
  const spaced = pipes.filter((at) => /\s\|\s/.test(row.slice(at - 1, at + 2))); // These are not the pipes of |x| or P(A|B).
  const isSurplus = pipes.length >= count && spaced.length >= count - 1;
  const borders = [start, ...(isSurplus ? spaced : pipes).slice(0, count - 1), end];
  const cells = borders.slice(1).map((border, index) => row.slice(borders[index] + 1, border).trim());
  return cells.map((cell) => cell.replace(TEX_OR_ESCAPED_PIPE, (_, formula) => formula ?? "|"));
}

// markdown-it finds the table, but it splits a row at every pipe and drops the cells beyond the header's.
wrap("table", (rule) => (state, ...rest) => {
  const first = state.tokens.length;
  if (!rule(state, ...rest)) return false;
  const tokens = state.tokens.slice(first);
  const count = tokens.filter(({ type }) => type === "th_open").length;
  let cells = [];
  for (const token of tokens) {
    if (token.type === "tr_open") cells = cellsOf(lineOf(state, token.map[0]).trim(), count);
    if (token.type === "inline") token.content = cells.shift() ?? "";
  }
  return true;
});
