// The API key, which is asked for only once the server has refused a request.

import { thisTab } from "./storage.js";

const dialog = document.getElementById("key-dialog");
const input = document.getElementById("key");
let key = thisTab.load("key") ?? "";

/** With no key there is no header, which leaves it free for a proxy's own login. */
export function keyHeaders() {
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  return key ? { Authorization: `Bearer ${bytes}` } : {};
}

/** Resolves to whether the user gave one. */
export async function askForKey() {
  document.getElementById("key-refused").textContent = key && "The server refused that key.";
  dialog.returnValue = "";
  dialog.showModal();
  input.select();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (!dialog.returnValue) return false;
  key = input.value.trim();
  thisTab.save("key", key);
  return true;
}
