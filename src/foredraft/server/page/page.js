// The page's state, and what its controls do.

import { call } from "./api.js";
import { Chat, firstChat, hasUnreadable, hasUnsaved, saveUnsaved } from "./chats.js";
import { $ } from "./elements.js";
import { showList } from "./list.js";
import { follow, hasText, history, interrupt, newReply, showTurn, textOf, verdict } from "./turns.js";

const FIELDS = ["message", "system", "temperature", "tokens", "seed"]; // The API key is never stored.
const SAVE_MILLISECONDS = 500;
const DRAW_MILLISECONDS = 25;

const methods = new Map(); // This holds each method's name, with what a request adds to get it.
let chat = null; // This is the conversation on show. Its `fields` follow what is typed.
let running = null; // This is the AbortController of the reply under way.

const readFields = () => Object.fromEntries(FIELDS.map((id) => [id, $(id).value]));
const isComposing = (event) => event.isComposing || event.keyCode === 229; // Safari gives only the code.
const joined = (...messages) => messages.filter(Boolean).join("\n\n");

function save() {
  chat.save();
  chat.keepInTab();
  $("unsaved").hidden = !hasUnsaved();
}

function setMessage(text) {
  $("message").value = chat.fields.message = text;
}

function show(other) {
  chat = other;
  for (const id of FIELDS) $(id).value = chat.fields[id] ?? "";
  showMethods();
  draw();
}

/** Leaves the conversation on show for another. The one that is left stays stored, unless it holds nothing of its own. */
function switchTo(other) {
  const { message, system } = chat.fields;
  if (!chat.turns.length && !message && ["", other.fields.system].includes(system)) chat.discard();
  notify("");
  other.touch();
  show(other);
  $("message").focus();
}

/** Takes the unsent text out of the conversation on show, so that it can go along to another. */
function takeMessage() {
  const { message } = chat.fields;
  setMessage("");
  chat.save();
  return message;
}

/** Begins another conversation with these turns and the present settings. Undo returns to the one on show. */
function branch(turns) {
  const fields = { ...chat.fields, message: takeMessage() };
  switchTo(new Chat({ turns: structuredClone(turns), fields, previous: chat.key }));
}

function undo() {
  const previous = Chat.open(chat.previous);
  if (!previous) return notify("The earlier conversation has been deleted.");
  const isKept = chat.turns.length > 0;
  previous.fields.message = joined(previous.fields.message, takeMessage());
  switchTo(previous);
  if (isKept) notify("The conversation that you left is kept under Chats.");
}

function openChat(key) {
  save();
  const other = key !== chat.key && Chat.open(key);
  if (other) switchTo(other);
}

function deleteChat(other) {
  other.remove();
  show(other.key === chat.key ? new Chat({ fields: { ...chat.fields, message: "", system: "" } }) : chat);
  saveUnsaved(); // There may be room for them now.
  save();
}

/** Shows a message under the conversation, and a button for its remedy if it has one. */
function notify(message, label = "", remedy = null) {
  $("problem").textContent = message;
  $("notice").hidden = !message;
  Object.assign($("remedy"), { textContent: label, hidden: !remedy, onclick: remedy });
}

/** Shows every turn and stores them. Returns the function that refreshes the last one. */
function draw() {
  const { turns } = chat;
  $("log").replaceChildren();
  $("hint").hidden = turns.length > 0;
  const refreshes = turns.map((turn) => showTurn($("log"), turn, { onCopy: copy, onRetry: turn === turns.at(-1) && !running && retry }));
  enableButtons();
  save();
  return refreshes.at(-1);
}

/** Returns a function that asks for `action` to run soon. A slow action runs less often, so the page stays responsive. */
function throttled(action, milliseconds) {
  let [timer, cost] = [0, 0];
  const run = () => {
    const start = performance.now();
    action();
    [timer, cost] = [0, performance.now() - start];
  };
  return () => (timer ||= setTimeout(run, Math.max(milliseconds, 5 * cost)));
}

function enableButtons() {
  $("stop").disabled = !running;
  for (const id of ["send", "undo", "chats"]) $(id).disabled = Boolean(running);
  $("undo").hidden = !chat.previous;
  $("clear").disabled = Boolean(running) || !chat.turns.length;
  $("race").disabled = Boolean(running) || $("method").value === "plain";
}

async function copy(text, shown) {
  try {
    await navigator.clipboard.writeText(text);
    notify("Copied.");
  } catch {
    getSelection().selectAllChildren(shown); // A browser gives its clipboard only to loopback and HTTPS.
    notify("The text is selected; copy it with the browser's own command.");
  }
}

async function request(path, body) {
  try {
    const response = await call(path, $("key").value.trim(), body && { model: $("model").textContent, ...body }, running?.signal);
    $("unlock").hidden = true;
    return response;
  } catch (error) {
    if (error.status === 401) $("unlock").hidden = false;
    throw error;
  }
}

/** A server with several models lets the user choose. A model that is not loaded does not say its method. */
async function findModel() {
  const { data } = await (await request("v1/models")).json();
  if (!data.length) throw new Error("There is no model on disk; get one with foredraft pull.");
  const model = data.find((each) => each.id === $("models").value) ?? data.find((each) => each.method) ?? data[0];
  const choices = data.length > 1 ? data : [];
  $("models").replaceChildren(...choices.map(({ id }) => new Option(id, id, false, id === model.id)));
  $("models").hidden = !choices.length;
  $("model").hidden = !$("models").hidden;
  $("model").textContent = model.id;
  methods.clear();
  methods.set(model.method ?? "auto", {});
  if (model.smc) methods.set("smc", { smc: true });
  methods.set("plain", { speculate: false });
  showMethods();
}

function showMethods() {
  $("method").replaceChildren(...[...methods.keys()].map((name) => new Option(name, name, false, name === chat.fields.method)));
  enableButtons();
}

function showSettings(shown) {
  $("settings").hidden = !shown;
  $("toggle").setAttribute("aria-expanded", shown);
}

/** Returns the settings of a request, or names the one to correct and returns null. */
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
    notify(problem);
    return null;
  }
  const drawn = seed ? Number(seed) : Math.floor(Math.random() * 2 ** 31);
  const given = (id) => ($(id).value ? $(id).valueAsNumber : undefined); // An empty field leaves the choice to the server.
  return { temperature: given("temperature"), max_tokens: given("tokens"), seed: drawn };
}

function messagesFor(earlier, question) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  return [...system, ...history(earlier), { role: "user", content: question }];
}

/** Streams the replies of the conversation's last turn. */
async function stream(turn, fields, racing) {
  await findModel(); // The key may be new, or the server may have been restarted with another method.
  const names = [$("method").value, ...(racing && $("method").value !== "plain" ? ["plain"] : [])];
  turn.replies = names.map(newReply);
  const updates = [throttled(draw(), DRAW_MILLISECONDS), throttled(save, SAVE_MILLISECONDS)];
  const speeds = [];
  // A race is run in turn, since requests that run together share each pass. It may not draft from an earlier reply.
  for (const [index, name] of names.entries()) {
    const response = await request("v1/chat/completions", { ...fields, ...methods.get(name), lookup_memory: !racing });
    speeds.push(await follow(turn.replies[index], response, () => updates.forEach((update) => update())));
  }
  if (speeds.length > 1) turn.verdict = verdict(turn.replies, speeds);
  $("status").textContent = textOf(turn.replies[0].content);
}

/**
 * Adds a turn for a question, and stores it before the server is asked. `begin` makes way for the turn.
 * If the request fails before any text comes, the turn is taken out and `takeBack` undoes what `begin` did.
 */
async function answer(question, racing, { begin, takeBack, again }) {
  const fields = settings();
  if (!fields) return;
  const turn = { question, seed: fields.seed, replies: [newReply($("method").value)] };
  running = new AbortController();
  notify("");
  begin();
  const earlier = [...chat.turns];
  chat.turns.push(turn);
  draw();
  document.querySelector("main").scrollTop = 0;
  try {
    await stream(turn, { ...fields, messages: messagesFor(earlier, question), stream: true, return_token_ids: true }, racing);
  } catch (error) {
    const stopped = error.name === "AbortError";
    interrupt(turn, stopped ? "Stopped" : "Cut off");
    if (!stopped && !hasText(turn)) {
      chat.turns.pop();
      takeBack();
    }
    if (!stopped) await explain(error, chat.turns.slice(0, earlier.length), question, again);
  }
  running = null;
  draw();
  if (document.activeElement === document.body || document.activeElement.disabled) $("message").focus();
}

async function explain(error, earlier, question, again) {
  const remembered = earlier.filter((turn) => !turn.forgotten);
  if (error.code !== "context_length_exceeded" || !remembered.length) return notify(error.message);
  const alone = await request("tokenize", { messages: messagesFor([], question) }).then((each) => each.json()).catch(() => null);
  if (!alone) return notify(error.message);
  if (alone.count >= alone.max_model_len) return notify("This message is too long for the model even by itself; shorten it.");
  notify("The conversation is full: the model's context holds no more.", "Leave out the older half and go on", () => {
    for (const turn of remembered.slice(0, Math.ceil(remembered.length / 2))) turn.forgotten = true;
    again();
  });
}

function send(racing) {
  const question = $("message").value;
  if (running) return;
  if (!question.trim()) return notify("The message is empty; type something first.");
  answer(question, racing, {
    begin: () => setMessage(""),
    takeBack: () => setMessage(joined(question, $("message").value)),
    again: () => send(racing),
  });
}

/** The new answer goes into another conversation, so that the old answer stays stored. */
function retry() {
  const [before, last] = [chat, chat.turns.at(-1)];
  answer(last.question, last.replies.length > 1, {
    begin: () => branch(chat.turns.slice(0, -1)),
    takeBack: () => {
      const failed = chat;
      before.fields = { ...failed.fields };
      show(before);
      failed.discard();
    },
    again: retry,
  });
}

const connect = () => findModel().catch((error) => notify(error.message));

$("models").addEventListener("change", connect);
$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  send(event.submitter === $("race"));
});
$("ask").addEventListener("input", ({ target }) => {
  chat.fields[target.id] = target.value;
  enableButtons();
  save();
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  send(false);
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  notify("");
  connect();
});
$("toggle").addEventListener("click", () => showSettings($("settings").hidden));
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => branch([]));
$("undo").addEventListener("click", undo);
$("chats").addEventListener("click", () => showList({ currentKey: chat.key, onOpen: openChat, onDelete: deleteChat }));
$("close").addEventListener("click", () => $("list").close());
addEventListener("keydown", (event) => event.key === "Escape" && !isComposing(event) && running?.abort());
// The second click of a double click would repeat the action, or land on a button that has just moved there.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
addEventListener("storage", ({ key }) => key === chat.key && save()); // Another tab has written there.
addEventListener("pagehide", save);
addEventListener("beforeunload", (event) => {
  save();
  if (hasUnsaved()) event.preventDefault();
});

show(firstChat() ?? new Chat({ fields: readFields() }));
if (!chat.turns.length && hasUnreadable()) notify("A stored conversation is damaged or from a later version. It is left as it is.");
connect();
