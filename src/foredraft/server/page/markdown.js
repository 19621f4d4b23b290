// Renders the Markdown that models write, and keeps the colour of each character that came from a draft.
// Text enters the page only as text nodes. HTML stays text, and an image is shown as a link, so nothing is fetched.
// A slice is { text, at }: a piece of the reply, and the place in the reply where it starts.

const MOST_DEPTH = 12;
const FENCE = /^ {0,3}(`{3,}|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// The lengths are bounded, so that a line with many unclosed marks is still quick to search.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_#|~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<a>[^\]]{1,300})\]\((?<url>(?:https?:\/\/|mailto:)[^\s)]{1,999})\)/,
    /\*\*(?<strong>\S(?:.{0,999}?\S)??\*?)\*\*/,
    /~~(?<del>\S(?:.{0,999}?\S)??)~~/,
    /(?<![\p{L}\p{N}*_])(?<mark>[*_])(?<em>[^\s*_](?:.{0,999}?[^\s*_])??)\k<mark>(?![\p{L}\p{N}*_])/u,
  ].map((pattern) => pattern.source).join("|"),
  "dgu",
);

const cut = ({ text, at }, start, end) => ({ text: text.slice(start, end), at: at + start });
const isBlank = (line) => !line.text.trim();
const indentOf = (line) => line.text.search(/\S/);
const child = (parent, tag) => parent.appendChild(document.createElement(tag));

/** Splits a slice at each occurrence of a character. */
function split(slice, separator) {
  let start = 0;
  return slice.text.split(separator).map((text) => cut(slice, start, (start += text.length + 1) - 1));
}

/** `runs` is a list of [text, whether it came from a draft]. */
class Renderer {
  constructor(runs) {
    this.whole = { text: runs.map(([text]) => text).join(""), at: 0 };
    this.drafted = runs.flatMap(([text, drafted]) => Array(text.length).fill(drafted));
  }

  text(parent, { text, at }) {
    for (let start = 0, end = 0; start < text.length; start = end) {
      const drafted = this.drafted[at + start];
      while (end < text.length && this.drafted[at + end] === drafted) end++;
      const holder = drafted ? Object.assign(child(parent, "span"), { className: "draft" }) : parent;
      holder.append(text.slice(start, end));
    }
  }

  inline(parent, slice, depth = 0) {
    let done = 0;
    for (const match of depth < MOST_DEPTH ? slice.text.matchAll(INLINE) : []) {
      this.text(parent, cut(slice, done, match.index));
      const kind = ["escaped", "code", "a", "strong", "del", "em"].find((name) => match.groups[name]);
      const inner = cut(slice, ...match.indices.groups[kind]);
      const element = kind === "escaped" ? parent : child(parent, kind);
      if (kind === "a") {
        Object.assign(element, { href: match.groups.url, title: match.groups.url, target: "_blank", rel: "noreferrer" });
      }
      if (kind === "escaped" || kind === "code") this.text(element, inner);
      else this.inline(element, inner, depth + 1);
      done = match.index + match[0].length;
    }
    this.text(parent, cut(slice, done));
  }

  blocks(parent, lines, depth = 0) {
    let next = 0;
    const takeWhile = (holds) => {
      const first = next;
      while (next < lines.length && holds(lines[next], next)) next++;
      return lines.slice(first, next);
    };
    const startsTable = (index) => lines[index].text.includes("|") && TABLE_RULE.test(lines[index + 1]?.text ?? "");
    const startsBlock = (line, index) =>
      [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line.text)) || startsTable(index);

    while (takeWhile(isBlank) && next < lines.length) {
      const line = lines[next++];
      let match;
      if ((match = FENCE.exec(line.text))) {
        const code = takeWhile((each) => !each.text.trim().startsWith(match[1]));
        this.lines(child(child(parent, "pre"), "code"), code, this.text);
        next++;
      } else if ((match = HEADING.exec(line.text))) {
        this.inline(child(parent, `h${Math.min(6, match[1].length + 2)}`), cut(line, match[0].length));
      } else if (RULE.test(line.text)) {
        child(parent, "hr");
      } else if (depth < MOST_DEPTH && QUOTE.test(line.text)) {
        const quoted = [line, ...takeWhile((each) => QUOTE.test(each.text))];
        this.blocks(child(parent, "blockquote"), quoted.map((each) => cut(each, QUOTE.exec(each.text)[0].length)), depth + 1);
      } else if (depth < MOST_DEPTH && (match = ITEM.exec(line.text))) {
        const tag = match[1] ? "OL" : "UL";
        const item = child(parent.lastChild?.tagName === tag ? parent.lastChild : child(parent, tag), "li");
        if (match[1]) item.value = Number(match[1]);
        const width = match[0].length;
        const inside = takeWhile((each) => isBlank(each) || indentOf(each) > indentOf(line) + 1);
        const unindented = inside.map((each) => cut(each, Math.max(0, Math.min(width, indentOf(each)))));
        this.blocks(item, [cut(line, width), ...unindented], depth + 1);
      } else if (startsTable(next - 1)) {
        next++;
        this.table(parent, [line, ...takeWhile((each) => each.text.includes("|"))]);
      } else {
        const rest = takeWhile((each, index) => !isBlank(each) && !startsBlock(each, index));
        this.lines(child(parent, "p"), [line, ...rest], this.inline);
      }
    }
  }

  lines(parent, lines, render) {
    lines.forEach((line, index) => {
      if (index) parent.append("\n");
      render.call(this, parent, line);
    });
  }

  table(parent, lines) {
    const table = child(parent, "table");
    lines.forEach((line, index) => {
      const row = child(table, "tr");
      const cells = split(line, "|").filter((cell, place, all) => !isBlank(cell) || (place && place < all.length - 1));
      for (const cell of cells) this.inline(child(row, index ? "td" : "th"), cell);
    });
  }
}

export function renderMarkdown(parent, runs) {
  const renderer = new Renderer(runs);
  parent.replaceChildren();
  renderer.blocks(parent, split(renderer.whole, "\n"));
}

export function renderText(parent, runs) {
  const renderer = new Renderer(runs);
  parent.replaceChildren();
  renderer.text(parent, renderer.whole);
}
