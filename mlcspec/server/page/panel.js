// What stands beside the conversation: its settings, and the list of all of them.

import { latestFirst, titleOf } from "./chats.js";
import { h, patch } from "./dom.js";

const $ = (id) => document.getElementById(id);
let models = []; // the names of those that can chat

export function setModels(names) {
  models = names;
}

/** The server may no longer have the model that a conversation was held with. */
export function modelOf({ model }) {
  return models.length && !models.includes(model) ? models[0] : model;
}

export function drawSettings(settings) {
  patch(
    $("model"),
    models.map((name) => h("option", { value: name }, name)),
  );
  $("model").value = modelOf(settings);
  $("model").disabled = models.length < 2;
  for (const name of ["system", "temperature"]) {
    if ($(name).value !== settings[name]) $(name).value = settings[name];
  }
}

export function drawList(open) {
  const entry = (chat) => {
    const [title, current] = [titleOf(chat), chat === open ? "true" : undefined];
    const button = (action, attributes, text) =>
      h("button", { type: "button", "data-action": action, "data-id": chat.id, ...attributes }, text);
    return h(
      "li",
      {},
      button("open", { dir: "auto", "aria-current": current, "aria-label": `Open: ${title}` }, title),
      button("delete", { "aria-label": `Delete: ${title}` }, "×"),
    );
  };
  patch($("chats"), latestFirst().map(entry));
}

/** On a narrow screen, the panel takes the conversation's place. */
export function showPanel(shown) {
  $("menu").setAttribute("aria-expanded", shown);
}

/** Says what is wrong, if they cannot be sent. */
export function checkSettings() {
  if ($("temperature").checkValidity()) return true;
  showPanel(true);
  return $("temperature").reportValidity();
}

$("menu").addEventListener("click", () => showPanel($("menu").ariaExpanded !== "true"));
