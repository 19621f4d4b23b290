// Shows a reply, and keeps the colour of each character that came from a draft. `runs` is a list of [text, from a draft].
// The parser's tokens become elements and text nodes. No HTML is ever parsed, so a reply can run and fetch nothing.

import { parser } from "./dialect.js";
import { add } from "./elements.js";

const MOST_DEPTH = 200; // Marks that are nested deeper stay text, because a browser cannot lay out a very deep tree.

/** Adds pieces of a reply to the page. The parser tells only their lines, so each is looked for after the one before. */
class Source {
  constructor(runs) {
    this.text = runs.map(([text]) => text).join("");
    this.drafted = new Uint8Array(this.text.length);
    runs.reduce((start, [text, drafted]) => (this.drafted.fill(drafted, start, start + text.length), start + text.length), 0);
    this.lineStarts = [0, ...Array.from(this.text.matchAll(/\r\n?|\n/g), (end) => end.index + end[0].length)];
    this.at = 0;
  }

  startOf(line) {
    return this.lineStarts[line] ?? this.text.length;
  }

  /** Moves past the next occurrence of a piece, and returns where that began, or -1. */
  pass(piece) {
    const found = this.text.indexOf(piece, this.at);
    if (found >= 0) this.at = found + piece.length;
    return found;
  }

  write(parent, text) {
    for (const piece of text.split(/(\n)/)) {
      const found = this.pass(piece);
      const isDrafted = (index) => found >= 0 && this.drafted[found + index] === 1;
      for (let start = 0, end = 0; start < piece.length; start = end) {
        while (end < piece.length && isDrafted(end) === isDrafted(start)) end++;
        (isDrafted(start) ? add(parent, "span", "draft") : parent).append(piece.slice(start, end));
      }
    }
  }
}

function open(parent, token) {
  // The page has headings of its own above a reply's.
  const element = add(parent, token.tag.replace(/(?<=^h)\d/, (level) => Math.min(6, Number(level) + 2)));
  const { href, title, style } = Object.fromEntries(token.attrs ?? []);
  if (href) Object.assign(element, { href, title: title ? `${title}\n${href}` : href, target: "_blank", rel: "noreferrer" });
  if (style) element.style.cssText = style; // This is the alignment of a table's column.
  if (token.type === "list_item_open" && token.markup !== "*") {
    element.style.listStyleType = `"${token.info}${token.markup} "`; // The number or the minus sign is the reply's own.
    if (token.info.length > 3) element.style.marginLeft = `${token.info.length - 3}ch`; // A long number needs room.
  }
  return element;
}

function addCode(parent, token, source) {
  const block = add(parent, "div", "code");
  const bar = add(block, "div", "bar");
  add(bar, "span", "", token.info);
  add(bar, "button", "copy-code", "Copy").setAttribute("aria-label", "Copy the code");
  if (token.type === "fence") source.at = source.startOf(token.map[0] + 1);
  source.write(add(add(block, "pre"), "code"), token.content.replace(/\n$/, ""));
}

function addTokens(root, tokens, source) {
  const parents = [root];
  for (const token of tokens) {
    const parent = parents.at(-1);
    if (token.map) source.at = Math.max(source.at, source.startOf(token.map[0]));
    if (token.nesting < 0) parents.pop();
    if (token.nesting && parents.length > MOST_DEPTH) {
      source.write(parent, token.markup);
      if (token.nesting > 0) parents.push(parent);
    } else if (token.nesting > 0) parents.push(open(parent, token));
    else if (token.type === "link_close") closeLink(parent, token, source);
    else if (token.type === "inline") addTokens(parent, token.children, source);
    else if (token.type === "hr") add(parent, "hr");
    else if (token.type === "code_inline") source.write(add(parent, "code"), token.content);
    else if (token.tag === "code") addCode(parent, token, source);
    else source.write(parent, token.content);
  }
}

function closeLink(link, token, source) {
  if (!link.textContent) link.append(link.href);
  if (token.markup !== "autolink") source.pass(")");
}

/** Splits the tokens of a text into those of each outermost block. */
function blocksOf(tokens) {
  const starts = tokens.flatMap((token, index) => (token.level === 0 && token.nesting >= 0 ? [index] : []));
  return starts.map((start, index) => tokens.slice(start, starts[index + 1]));
}

const shownText = new WeakMap(); // This holds the text from which each outermost element was made.

/** Blocks that are shown already are left alone, so a long reply stays quick and a selection in it stays put. */
export function renderMarkdown(parent, runs) {
  const source = new Source(runs);
  blocksOf(parser.parse(source.text, {})).forEach((tokens, index) => {
    const text = source.text.slice(...tokens[0].map.map((line) => source.startOf(line)));
    if (shownText.get(parent.children[index]) === text) return;
    while (parent.children[index]) parent.lastChild.remove();
    source.at = 0;
    addTokens(parent, tokens, source);
    shownText.set(parent.lastChild, text);
  });
}

export function renderText(parent, runs) {
  const source = new Source(runs);
  source.at = parent.textContent.length; // A reply only grows.
  source.write(parent, source.text.slice(source.at));
}
