// A turn is { question, seed, replies, verdict, forgotten }. A race has two replies, and the first enters the history.
// A reply is { label, reasoning, content, figures, running }, whose two texts are lists of [text, from a draft].

import { events } from "./api.js";
import { renderMarkdown, renderText } from "./markdown.js";

export const textOf = (runs) => runs.map(([text]) => text).join("");

export const newReply = (label) => ({ label, reasoning: [], content: [], figures: "Waiting", running: true });

/** The messages that the model is shown. A question that got no answer is left out. */
export function history(turns) {
  return turns.flatMap(({ question, replies, forgotten }) => {
    const content = textOf(replies[0].content);
    return forgotten || !content.trim() ? [] : [{ role: "user", content: question }, { role: "assistant", content }];
  });
}

/** Marks the replies of a turn that have not finished. */
export function interrupt(turn, figures) {
  for (const reply of turn.replies.filter((each) => each.running)) Object.assign(reply, { figures, running: false });
}

/** Fills a reply from its stream, and returns its tokens and its speed. */
export async function follow(reply, response, changed) {
  const timing = { tokens: [], speed: 0 };
  for await (const { choices: [choice] } of events(response)) {
    timing.tokens.push(...choice.token_ids);
    for (const field of ["reasoning", "content"].filter((each) => choice.delta[each])) {
      reply[field].push([choice.delta[field], choice.from_draft]);
    }
    const figures = choice.speculation;
    if (figures) {
      timing.speed = figures.decode_seconds && (timing.tokens.length - 1) / figures.decode_seconds;
      Object.assign(reply, { label: figures.method, figures: describe(timing.speed, choice), running: false });
    } else {
      reply.figures = `${timing.tokens.length} tokens`;
    }
    changed();
  }
  return timing;
}

function describe(speed, { speculation: figures, finish_reason: reason }) {
  const parts = speed ? [`${speed.toFixed(1)} tokens/s`, `${figures.tokens_per_step.toFixed(2)} tokens a step`] : [];
  if (figures.drafted) parts.push(`${figures.accepted} of ${figures.drafted} draft tokens accepted`);
  parts.push(figures.exact ? "exact" : "approximate");
  if (reason === "length") parts.push("cut at the limit");
  return parts.join(" · ");
}

export function verdict([first, second], [ours, theirs]) {
  const same = ours.tokens.join() === theirs.tokens.join() ? "the same text" : "another text";
  if (!ours.speed || !theirs.speed) return `Too short to time, with ${same}.`;
  return `${first.label} ran at ${(ours.speed / theirs.speed).toFixed(2)}x the speed of ${second.label}, with ${same}.`;
}

function add(parent, tag, className, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

/** Adds a turn to the page, and returns a function that shows its latest state. */
export function showTurn(log, turn, { onCopy, onRetry }) {
  const section = add(log, "section", turn.forgotten ? "turn forgotten" : "turn");
  add(section, "div", "question text", turn.question);
  const row = add(section, "div", "replies");
  const cards = turn.replies.map((reply) => {
    const card = row.appendChild(document.getElementById("reply").content.firstElementChild.cloneNode(true));
    card.querySelector(".copy").addEventListener("click", () => onCopy(textOf(reply.content), card.querySelector(".content")));
    return card;
  });
  const result = add(section, "p", "verdict");
  const about = add(section, "p", "about", `Seed ${turn.seed}${turn.forgotten ? " · no longer shown to the model" : ""} `);
  if (onRetry) add(about, "button", "retry", "Retry").addEventListener("click", onRetry);

  const refresh = () => {
    turn.replies.forEach((reply, index) => {
      const part = (selector) => cards[index].querySelector(selector);
      part("h2").textContent = reply.label;
      part("details").hidden = !reply.reasoning.length;
      renderText(part(".reasoning"), reply.reasoning);
      renderMarkdown(part(".content"), reply.content);
      part(".figures").textContent = reply.figures;
    });
    result.textContent = turn.verdict ?? "";
  };
  refresh();
  return refresh;
}
