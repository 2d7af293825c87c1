// The conversations. Each is stored by itself, so that tabs do not overwrite one another's.

import { allTabs, nameOf, newId, thisTab } from "./storage.js";

const PREFIX = "chat:";
const DEFAULTS = { model: "", system: "", temperature: "" }; // empty: the server's or the model's
const TITLE_LENGTH = 80;

const chats = new Map(); // by id: those that have turns, even if storing them has failed

const chatId = () => PREFIX + newId();

/** It starts with the settings that were chosen last. */
export function newChat(turns = []) {
  return { id: chatId(), settings: { ...DEFAULTS, ...allTabs.load("settings") }, turns, usedAt: 0 };
}

export const findChat = (id) => chats.get(id);
export const latestFirst = () => [...chats.values()].sort((a, b) => b.usedAt - a.usedAt);
export const titleOf = (chat) => chat.turns[0].question.trim().slice(0, TITLE_LENGTH) || "Image";
export const picturesOf = (chat) => chat.turns.flatMap((turn) => turn.pictures ?? []);

/** Returns whether it was stored. */
export function saveChat(chat) {
  if (!chat.turns.length) {
    removeChat(chat);
    return true;
  }
  chats.set(chat.id, chat);
  // Leaving the page ends the answer that is being written.
  const turns = chat.turns.map((turn) => ({ ...turn, ending: turn.ending ?? "stopped" }));
  return allTabs.save(chat.id, { ...chat, turns });
}

export function removeChat(chat) {
  chats.delete(chat.id);
  allTabs.save(chat.id, null);
}

export function rememberSettings(chat) {
  allTabs.save("settings", chat.settings);
}

/** If another tab changes the one that `busyChat()` gives, this tab's goes on as a copy. */
export function followOtherTabs(busyChat, changed) {
  addEventListener("storage", ({ key }) => {
    const id = nameOf(key);
    if (!id?.startsWith(PREFIX)) return;
    const busy = busyChat();
    if (busy?.id === id) saveChat(Object.assign(busy, { id: chatId() }));
    read(id);
    changed(id);
  });
}

function read(id) {
  const chat = allTabs.load(id);
  if (chat?.turns?.length) chats.set(id, chat);
  else chats.delete(id);
}

for (const id of allTabs.names()) if (id.startsWith(PREFIX)) read(id);

// Earlier releases kept two conversations, for the tab alone.
for (const name of ["other-turns", "turns"]) {
  const chat = { ...newChat(thisTab.load(name) ?? []), usedAt: Date.now() };
  if (chat.turns.length && saveChat(chat)) thisTab.save(name, null);
  if (chat.turns.length && name === "turns") thisTab.save("open-chat", chat.id);
}
