// The conversations in the browser's storage. Each has a key of its own, so no tab writes over another's.
// A stored value is { format, updated, base, previous, turns, fields }. `updated` is the time of its last change,
// `base` is the `updated` of the value that it replaces, and `previous` is the key that Undo returns to.

import { interrupt, isTurn, textOf } from "./turns.js";

const FORMAT = 2;
const PREFIX = "foredraft-page:";
const TAB_KEY = "foredraft-page-tab"; // In a tab's own storage, this holds the key of its conversation.
const FORMAT_1_KEY = "foredraft-page";

/** A storage that never throws. One that is blocked is empty, and `set` tells whether it worked. */
function guarded(name) {
  const attempt = (action, otherwise) => {
    try {
      return action(window[name]);
    } catch {
      return otherwise;
    }
  };
  return {
    keys: () => attempt(Object.keys, []).filter((key) => key.startsWith(PREFIX)),
    get: (key) => attempt((storage) => storage.getItem(key), null),
    set: (key, value) => attempt((storage) => (storage.setItem(key, value), true), false),
    remove: (key) => attempt((storage) => storage.removeItem(key)),
  };
}

const shared = guarded("localStorage");
const tab = guarded("sessionStorage");
// Values that the shared storage refused wait here, and in the tab's storage, which outlives a reload.
const unsaved = new Map(tab.keys().map((key) => [key, tab.get(key)]));

let latest = 0;
const now = () => (latest = Math.max(Date.now(), latest + 1)); // No two changes have the same time.
const newKey = () => PREFIX + crypto.getRandomValues(new Uint32Array(2)).join("-");
const contentOf = ({ previous, turns, fields }) => JSON.stringify({ previous, turns, fields });

/** Returns null for a value that is damaged or has another format. */
function decode(text, format = FORMAT) {
  try {
    const value = JSON.parse(text);
    const hasFields = [value.fields.message, value.fields.system].every((field) => typeof field === "string");
    return value.format === format && hasFields && value.turns.concat(value.replaced ?? []).every(isTurn) ? value : null;
  } catch {
    return null;
  }
}

/** Whether `whole` has every question, answer and typed text that `part` has. */
function includes(whole, part) {
  const texts = (turn) => [turn.question, ...turn.replies.flatMap((reply) => [reply.reasoning, reply.content].map(textOf))];
  const hasTurn = (turn, index) => {
    const others = whole.turns[index] ? texts(whole.turns[index]) : [];
    return texts(turn).every((text, place) => others[place]?.startsWith(text));
  };
  const messages = [whole.fields.message, ...whole.turns.slice(part.turns.length).map((turn) => turn.question)];
  return part.turns.every(hasTurn)
    && messages.some((message) => message.startsWith(part.fields.message))
    && whole.fields.system.startsWith(part.fields.system);
}

export class Chat {
  #written; // This is the content when it was last read or written.

  constructor({ turns = [], fields = {}, previous = null, updated = 0, base = null, key = newKey() } = {}) {
    Object.assign(this, { turns, fields, previous, updated, base, key });
  }

  /** Returns null if the key holds nothing that can be read. */
  static open(key) {
    const value = decode(unsaved.get(key) ?? shared.get(key));
    if (!value) return null;
    const chat = new Chat({ ...value, key, base: unsaved.has(key) ? value.base : value.updated });
    for (const turn of chat.turns) interrupt(turn, "Cut off");
    chat.#written = contentOf(chat);
    return chat;
  }

  /** Stores the conversation. If another tab has written under its key meanwhile, this one moves to a new key. */
  save() {
    const content = contentOf(this);
    const isChanged = content !== this.#written;
    const text = shared.get(this.key);
    const stored = decode(text);
    const isOvertaken = text !== null && stored?.updated !== this.base;
    if (!isChanged && !unsaved.has(this.key) && (!isOvertaken || (stored && includes(stored, this)))) return;
    this.#forgetUnsaved();
    if (isOvertaken) Object.assign(this, { key: newKey(), base: null });
    if (isChanged) this.updated = now();
    this.#written = content;
    const { updated, base, previous, turns, fields } = this;
    const value = JSON.stringify({ format: FORMAT, updated, base, previous, turns, fields });
    if (shared.set(this.key, value)) {
      this.base = updated;
    } else {
      unsaved.set(this.key, value);
      tab.set(this.key, value);
    }
  }

  /** Makes the next `save` count as a change, so that this becomes the latest conversation. */
  touch() {
    this.#written = null;
  }

  /** Makes this the conversation that a reload of the tab shows. */
  keepInTab() {
    tab.set(TAB_KEY, this.key);
  }

  remove() {
    this.#forgetUnsaved();
    shared.remove(this.key);
  }

  /** Removes the conversation, unless another tab has gone on with it. */
  discard() {
    this.#forgetUnsaved();
    if (decode(shared.get(this.key))?.updated === this.base) shared.remove(this.key);
  }

  #forgetUnsaved() {
    unsaved.delete(this.key);
    tab.remove(this.key);
  }
}

const allKeys = () => [...new Set([...shared.keys(), ...unsaved.keys()])];

/** Every conversation that can be read, the latest first. */
export const allChats = () => allKeys().map(Chat.open).filter(Boolean).sort((one, other) => other.updated - one.updated);

export const hasUnsaved = () => unsaved.size > 0;

export function saveUnsaved() {
  for (const key of [...unsaved.keys()]) Chat.open(key)?.save();
}

export function hasUnreadable() {
  const old = shared.get(FORMAT_1_KEY);
  return allKeys().some((key) => !Chat.open(key)) || (old !== null && !decode(old, 1));
}

/** Format 1 was { turns, replaced, fields } under one key, which is removed once its conversations have their own. */
function migrate(storage) {
  const old = decode(storage.get(FORMAT_1_KEY), 1);
  if (!old) return null;
  const keep = (parts) => {
    const chat = allChats().find((each) => includes(each, parts)) ?? new Chat(parts);
    for (const turn of chat.turns) interrupt(turn, "Cut off");
    chat.save();
    return chat;
  };
  const previous = old.replaced?.length ? keep({ turns: old.replaced, fields: { ...old.fields, message: "" } }) : null;
  const chat = keep({ turns: old.turns, fields: old.fields, previous: previous?.key });
  if (!hasUnsaved()) storage.remove(FORMAT_1_KEY);
  return chat;
}

/** The conversation that this tab had, or else the latest. Returns null if there is none. */
export function firstChat() {
  migrate(shared);
  return migrate(tab) ?? Chat.open(tab.get(TAB_KEY)) ?? allChats()[0] ?? null;
}
