// Text from the model or the user enters the page only through textContent.

const $ = (id) => document.getElementById(id);
const methods = new Map(); // each name, with what a request adds to get it
let conversation = [];
let running = null; // the AbortController of the reply under way

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function complain(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  if (response.status === 401) throw new Error(key ? "That key is wrong." : "This server needs its API key.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const blocks = (pending + part.value).split("\n\n");
    pending = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The reply was cut off.");
}

function write(parent, text, className) {
  if (parent.lastChild?.className === className) parent.lastChild.append(text);
  else add(parent, "span", className, text);
}

function newCard(row, method) {
  const card = row.appendChild($("reply").content.firstElementChild.cloneNode(true));
  card.querySelector("h2").textContent = method;
  card.querySelector(".figures").textContent = "Waiting";
  return card;
}

function describe(speed, figures, reason) {
  const parts = [`${speed.toFixed(1)} tokens/s`, `${figures.tokens_per_step.toFixed(2)} tokens a step`];
  if (figures.drafted) parts.push(`${figures.accepted} of ${figures.drafted} draft tokens accepted`);
  parts.push(figures.exact ? "exact" : "approximate");
  if (reason === "length") parts.push("cut at the limit");
  return parts.join(" · ");
}

/** Streams one reply into its card, and returns its tokens and its speed. */
async function answer(card, method, request) {
  const body = JSON.stringify({ ...request, ...methods.get(method), stream: true, return_token_ids: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
  const reply = { tokens: [], speed: 0 };
  const shown = card.querySelector(".figures");
  let started;
  for await (const { choices: [choice] } of events(response)) {
    started ??= performance.now();
    reply.tokens.push(...choice.token_ids);
    const figures = choice.speculation;
    const seconds = figures ? figures.decode_seconds : (performance.now() - started) / 1000;
    reply.speed = seconds && (reply.tokens.length - 1) / seconds;
    for (const field of ["reasoning", "content"].filter((field) => choice.delta[field])) {
      write(card.querySelector(`.${field}`), choice.delta[field], choice.from_draft ? "draft" : "");
    }
    if (choice.delta.reasoning) card.querySelector("details").hidden = false;
    if (figures) shown.textContent = describe(reply.speed, figures, choice.finish_reason);
    else if (seconds > 0.1) shown.textContent = `${reply.speed.toFixed(1)} tokens/s`;
  }
  return reply;
}

function verdict(method, ours, plain) {
  const same = ours.tokens.join() === plain.tokens.join() ? "the same text" : "another text";
  if (!ours.speed || !plain.speed) return `Too short to time, with ${same}.`;
  return `${method} ran at ${(ours.speed / plain.speed).toFixed(2)}x the speed of plain, with ${same}.`;
}

function setRunning(controller) {
  running = controller;
  $("stop").hidden = !running;
  for (const id of ["send", "clear"]) $(id).disabled = Boolean(running);
  $("race").disabled = Boolean(running) || $("method").value === "plain";
}

async function send(racing) {
  const question = { role: "user", content: $("message").value };
  const method = $("method").value;
  const request = {
    messages: [...conversation, question],
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("tokens").valueAsNumber,
    seed: $("seed").value ? $("seed").valueAsNumber : Math.floor(Math.random() * 2 ** 31),
    lookup_memory: !racing, // a race must not be won by drafting from an earlier reply
  };
  const turn = add($("log"), "section", "turn");
  add(turn, "div", "question text", question.content);
  const row = add(turn, "div", "replies");
  const cards = (racing ? [method, "plain"] : [method]).map((name) => newCard(row, name));
  $("hint").hidden = true;
  $("message").value = "";
  $("log").parentElement.scrollTop = 0;
  complain("");
  setRunning(new AbortController());
  try {
    const ours = await answer(cards[0], method, request);
    // In turn, since requests that run together share each pass of the model.
    const plain = racing && (await answer(cards[1], "plain", request));
    if (racing) add(turn, "p", "verdict", verdict(method, ours, plain));
  } catch (error) {
    if (error.name !== "AbortError") complain(error.message);
    for (const shown of row.querySelectorAll(".figures")) {
      if (shown.textContent === "Waiting") shown.textContent = "Stopped";
    }
  }
  const content = cards[0].querySelector(".content").textContent;
  if (content || $("problem").hidden) {
    conversation.push(question, { role: "assistant", content });
  } else {
    turn.remove();
    $("message").value ||= question.content;
  }
  setRunning(null);
}

async function findModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    $("model").textContent = model.id;
    methods.set(model.method, {});
    if (model.smc) methods.set("smc", { smc: true });
    methods.set("plain", { speculate: false });
    $("method").replaceChildren(...[...methods.keys()].map((name) => new Option(name)));
    complain("");
  } catch (error) {
    complain(error.message);
  }
  setRunning(running);
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) send(event.submitter === $("race"));
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  findModel();
});
$("method").addEventListener("change", () => setRunning(running));
$("stop").addEventListener("click", () => running.abort());
$("clear").addEventListener("click", () => {
  conversation = [];
  for (const turn of $("log").querySelectorAll(".turn")) turn.remove();
  $("hint").hidden = false;
  complain("");
});
findModel();
