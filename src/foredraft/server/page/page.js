// The page's state, and what its controls do.

import { call, ServerError } from "./api.js";
import { follow, history, interrupt, newReply, showTurn, textOf, verdict } from "./turns.js";

const STORED = "foredraft-page";
const FORMAT = 1;
const FIELDS = ["message", "system", "method", "temperature", "tokens", "seed"];

const $ = (id) => document.getElementById(id);
const methods = new Map(); // This holds each method's name, with what a request adds to get it.
let turns = [];
let replaced = null; // These are the turns that Undo would bring back.
let savedMethod = "";
let running = null; // This is the AbortController of the reply under way.

// A tab keeps its own conversation, and a new tab starts from the latest one. The API key is never stored.
function save() {
  const fields = Object.fromEntries(FIELDS.map((id) => [id, $(id).value]));
  const state = JSON.stringify({ format: FORMAT, turns, replaced, fields: { ...fields, method: fields.method || savedMethod } });
  try {
    for (const storage of [sessionStorage, localStorage]) storage.setItem(STORED, state);
  } catch {
    notify("The browser cannot store this conversation, so a reload would lose it.");
  }
}

function restore() {
  try {
    const state = JSON.parse(sessionStorage.getItem(STORED) ?? localStorage.getItem(STORED));
    if (state?.format !== FORMAT) return;
    ({ turns, replaced } = state);
    for (const id of FIELDS) $(id).value = state.fields[id];
    savedMethod = state.fields.method;
    for (const turn of turns) interrupt(turn, "Cut off");
  } catch {
    turns = [];
  }
}

/** Shows a message under the conversation, and a button for its remedy if it has one. */
function notify(message, label = "", remedy = null) {
  $("problem").textContent = message;
  $("notice").hidden = !message;
  Object.assign($("remedy"), { textContent: label, hidden: !remedy, onclick: remedy });
}

function offerUndo() {
  if (!replaced) return notify("");
  notify("The conversation was changed.", "Undo", () => replaceTurns(replaced));
}

function replaceTurns(others) {
  [turns, replaced] = [others, turns];
  draw();
  offerUndo();
  $("message").focus();
}

/** Shows every turn and stores them. Returns the function that refreshes the last one. */
function draw() {
  $("log").replaceChildren();
  $("hint").hidden = turns.length > 0;
  const refreshes = turns.map((turn) => showTurn($("log"), turn, { onCopy: copy, onRetry: turn === turns.at(-1) && !running && retry }));
  enableButtons();
  save();
  return refreshes.at(-1);
}

function enableButtons() {
  $("stop").disabled = !running;
  $("send").disabled = Boolean(running);
  $("clear").disabled = Boolean(running) || !turns.length;
  $("race").disabled = Boolean(running) || $("method").value === "plain";
}

async function copy(text, shown) {
  try {
    await navigator.clipboard.writeText(text);
    notify("Copied.");
  } catch {
    getSelection().selectAllChildren(shown); // A browser gives its clipboard only to loopback and HTTPS.
    notify("The reply is selected; copy it with the browser's own command.");
  }
}

async function request(path, body) {
  try {
    const response = await call(path, $("key").value.trim(), body, running?.signal);
    $("unlock").hidden = true;
    return response;
  } catch (error) {
    if (error.status === 401) $("unlock").hidden = false;
    throw error;
  }
}

async function findModel() {
  const [model] = (await (await request("v1/models")).json()).data;
  const chosen = $("method").value || savedMethod;
  $("model").textContent = model.id;
  methods.clear();
  methods.set(model.method, {});
  if (model.smc) methods.set("smc", { smc: true });
  methods.set("plain", { speculate: false });
  $("method").replaceChildren(...[...methods.keys()].map((name) => new Option(name, name, false, name === chosen)));
  enableButtons();
}

function showSettings(shown) {
  $("settings").hidden = !shown;
  $("toggle").setAttribute("aria-expanded", shown);
}

/** Returns the settings of a request, or throws an error that names the one to correct. */
function settings() {
  const seed = $("seed").value.trim();
  const problems = {
    temperature: !$("temperature").validity.valid && "The temperature must be a number of at least 0.",
    tokens: !$("tokens").validity.valid && "Most tokens must be a whole number of at least 1.",
    seed: !(/^\d*$/.test(seed) && Number.isSafeInteger(Number(seed))) && `A seed is a whole number from 0 to ${Number.MAX_SAFE_INTEGER}.`,
  };
  for (const [id, problem] of Object.entries(problems).filter(([, each]) => each)) {
    showSettings(true);
    $(id).focus();
    throw new ServerError(problem);
  }
  const drawn = seed ? Number(seed) : Math.floor(Math.random() * 2 ** 31);
  return { temperature: $("temperature").valueAsNumber, max_tokens: $("tokens").valueAsNumber, seed: drawn };
}

function messagesFor(earlier, question) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  return [...system, ...history(earlier), { role: "user", content: question }];
}

/** Answers a question after the `earlier` turns. If no reply comes, the turns stay as they were and it returns false. */
async function answer(earlier, question, racing) {
  const before = turns;
  let turn = null;
  running = new AbortController();
  enableButtons();
  notify("");
  try {
    const fields = { ...settings(), messages: messagesFor(earlier, question), stream: true, return_token_ids: true };
    await findModel(); // The key may be new, or the server may have been restarted with another method.
    const names = [$("method").value, ...(racing && $("method").value !== "plain" ? ["plain"] : [])];
    turn = { question, seed: fields.seed, replies: names.map(newReply) };
    turns = [...earlier, turn];
    replaced = earlier === before ? null : replaced;
    const refresh = draw();
    let frame = 0;
    const changed = () => (frame ||= requestAnimationFrame(() => (refresh(), (frame = 0))));
    document.querySelector("main").scrollTop = 0;
    const timings = [];
    // A race is run in turn, since requests that run together share each pass. It may not draft from an earlier reply.
    for (const [index, name] of names.entries()) {
      const response = await request("v1/chat/completions", { ...fields, ...methods.get(name), lookup_memory: !racing });
      timings.push(await follow(turn.replies[index], response, changed));
    }
    if (timings.length > 1) turn.verdict = verdict(turn.replies, timings);
    $("status").textContent = textOf(turn.replies[0].content);
  } catch (error) {
    const stopped = error.name === "AbortError";
    if (turn) interrupt(turn, stopped ? "Stopped" : "Cut off");
    const [reply] = turn?.replies ?? [];
    if (!reply || !(stopped || reply.content.length || reply.reasoning.length)) turns = before;
    if (!stopped) await explain(error, earlier, question, racing);
  }
  running = null;
  draw();
  if (document.activeElement === document.body || document.activeElement.disabled) $("message").focus();
  return turns !== before;
}

async function explain(error, earlier, question, racing) {
  const remembered = earlier.filter((turn) => !turn.forgotten);
  if (error.code !== "context_length_exceeded" || !remembered.length) return notify(error.message);
  const alone = await request("tokenize", { messages: messagesFor([], question) }).then((each) => each.json()).catch(() => null);
  if (!alone || alone.count >= alone.max_model_len) return notify("This message is too long for the model even by itself; shorten it.");
  const wasRetry = earlier.length < turns.length;
  notify("The conversation is full: the model's context holds no more.", "Leave out the older half and go on", () => {
    for (const turn of remembered.slice(0, Math.ceil(remembered.length / 2))) turn.forgotten = true;
    return wasRetry ? retry() : send(racing);
  });
}

async function send(racing) {
  const question = $("message").value;
  if (running) return;
  if (!question.trim()) return notify("The message is empty; type something first.");
  $("message").value = "";
  if (!(await answer(turns, question, racing))) $("message").value = [question, $("message").value].filter(Boolean).join("\n\n");
  save();
}

async function retry() {
  const before = turns;
  const last = turns.at(-1);
  if (running || !(await answer(turns.slice(0, -1), last.question, last.replies.length > 1))) return;
  replaced = before;
  save();
  if ($("notice").hidden) offerUndo();
}

const connect = () => findModel().then(offerUndo, (error) => notify(error.message));

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  send(event.submitter === $("race"));
});
$("ask").addEventListener("input", () => (enableButtons(), save()));
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send(false);
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
$("toggle").addEventListener("click", () => showSettings($("settings").hidden));
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => replaceTurns([]));
addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
addEventListener("pagehide", save);

restore();
draw();
connect();
