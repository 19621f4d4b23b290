// The dialog that lists the stored conversations.

import { allChats } from "./chats.js";
import { $, add } from "./elements.js";
import { textOf } from "./turns.js";

const TITLE_LENGTH = 80;

const titleOf = ({ turns, fields }) => (turns[0]?.question || fields.message || fields.system).trim().slice(0, TITLE_LENGTH);

export function showList({ currentKey, onOpen, onDelete }) {
  const chats = allChats().filter(titleOf);
  $("no-chats").hidden = chats.length > 0;
  $("rows").replaceChildren();
  for (const chat of chats) {
    const row = add($("rows"), "li");
    const opener = add(row, "button", "opener");
    const when = new Date(chat.updated).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const size = `${chat.turns.length} ${chat.turns.length === 1 ? "turn" : "turns"}`;
    add(opener, "span", "", titleOf(chat));
    add(opener, "span", "last-answer", textOf(chat.turns.at(-1)?.replies[0].content ?? []).slice(0, TITLE_LENGTH));
    add(opener, "small", "", [size, when, chat.fields.message && "unsent text", chat.key === currentKey && "open"].filter(Boolean).join(" · "));
    opener.addEventListener("click", () => ($("list").close(), onOpen(chat.key)));
    add(row, "button", "", "Delete").addEventListener("click", () => {
      if (!confirm(`Delete "${titleOf(chat)}" (${size})? This cannot be undone.`)) return;
      onDelete(chat);
      row.remove();
    });
  }
  $("list").showModal();
}
