// A turn is { question, seed, replies, verdict, forgotten }. A race has two replies, and the first enters the history.
// A reply is { label, reasoning, content, figures, running }, whose two texts are lists of [text, from a draft].

import { events } from "./api.js";
import { add } from "./elements.js";
import { renderMarkdown, renderText } from "./markdown.js";

export const textOf = (runs) => runs.map(([text]) => text).join("");

export const newReply = (label) => ({ label, reasoning: [], content: [], figures: "Waiting", running: true });

const areRuns = (runs) => Array.isArray(runs) && runs.every((run) => Array.isArray(run) && typeof run[0] === "string");

/** Whether a stored value has the shape of a turn. */
export const isTurn = ({ question, replies }) =>
  typeof question === "string" && replies.length > 0 && replies.every((reply) => areRuns(reply.reasoning) && areRuns(reply.content));

export const hasText = ({ replies }) => replies.some((reply) => reply.content.length || reply.reasoning.length);

const isAnswered = ({ replies }) => Boolean(textOf(replies[0].content).trim());

/** The messages that the model is shown. A question that got no answer is left out. */
export function history(turns) {
  return turns.filter((turn) => !turn.forgotten && isAnswered(turn)).flatMap(({ question, replies }) => [
    { role: "user", content: question },
    { role: "assistant", content: textOf(replies[0].content) },
  ]);
}

/** Marks the replies of a turn that have not finished. */
export function interrupt(turn, figures) {
  for (const reply of turn.replies.filter((each) => each.running)) Object.assign(reply, { figures, running: false });
}

/** Fills a reply from its stream, and returns its speed in tokens a second. */
export async function follow(reply, response, changed) {
  let [tokens, speed] = [0, 0];
  for await (const { choices: [choice] } of events(response)) {
    tokens += choice.token_ids.length;
    for (const field of ["reasoning", "content"].filter((each) => choice.delta[each])) {
      const last = reply[field].at(-1);
      if (last && last[1] === choice.from_draft) last[0] += choice.delta[field];
      else reply[field].push([choice.delta[field], choice.from_draft]);
    }
    const figures = choice.speculation;
    if (figures) {
      speed = figures.decode_seconds && (tokens - 1) / figures.decode_seconds;
      Object.assign(reply, { label: figures.method, figures: describe(speed, choice), running: false });
    } else {
      reply.figures = `${tokens} tokens`;
    }
    changed();
  }
  return speed;
}

function describe(speed, { speculation: figures, finish_reason: reason }) {
  const parts = speed ? [`${speed.toFixed(1)} tokens/s`, `${figures.tokens_per_step.toFixed(2)} tokens a step`] : [];
  if (figures.drafted) parts.push(`${figures.accepted} of ${figures.drafted} draft tokens accepted`);
  parts.push(figures.exact ? "exact" : "approximate");
  if (reason === "length") parts.push("cut at the limit");
  return parts.join(" · ");
}

export function verdict([first, second], [ours, theirs]) {
  const isSame = ["reasoning", "content"].every((field) => textOf(first[field]) === textOf(second[field]));
  const same = isSame ? "the same text" : "another text";
  if (!ours || !theirs) return `Too short to time, with ${same}.`;
  return `${first.label} ran at ${(ours / theirs).toFixed(2)}x the speed of ${second.label}, with ${same}.`;
}

/** Adds a turn to the page, and returns a function that shows its latest state. */
export function showTurn(log, turn, { onCopy, onRetry }) {
  const section = add(log, "section", turn.forgotten ? "turn forgotten" : "turn");
  add(section, "div", "question text", turn.question);
  const row = add(section, "div", "replies");
  const cards = turn.replies.map((reply) => {
    const card = row.appendChild(document.getElementById("reply").content.firstElementChild.cloneNode(true));
    card.querySelector(".copy").addEventListener("click", () => onCopy(textOf(reply.content), card.querySelector(".content")));
    card.addEventListener("click", ({ target }) => {
      const code = target.matches(".copy-code") && target.closest(".code").querySelector("code");
      if (code) onCopy(code.textContent, code);
    });
    return card;
  });
  const result = add(section, "p", "verdict");
  const isLeftOut = turn.forgotten || !(turn.replies[0].running || isAnswered(turn));
  const about = add(section, "p", "about", `Seed ${turn.seed}${isLeftOut ? " · no longer shown to the model" : ""} `);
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
