// Requests to the server that sent this page. A failure is an Error whose message can be shown.
// Its `kind` is "key", "length" or "refused" if the user can do something about that.

import { askForKey, keyHeaders } from "./key.js";

const SILENCE_MS = 15_000; // three of a stream's heartbeats
const SILENT = "The server is not responding. Still waiting for it…";
const UNREACHABLE = "The server cannot be reached. Check that it is running, then retry.";
export const CUT_OFF = "The connection closed before the answer ended.";
const NO_KEY = "This server needs its API key. Press “Enter API key” when you have it.";

const overdue = new Set(); // what has been waited for too long. Several requests may be under way

/** A model whose task the server does not know yet may well chat. */
export async function chatModels({ mayAskForKey }) {
  const { data } = await (await request("v1/models", {}, mayAskForKey)).json();
  return data.filter(({ task }) => (task ?? "generate") === "generate").map(({ id }) => id);
}

/** `fields` are the request's. */
export async function* chatChunks(fields, signal) {
  const stream_options = { include_usage: true, include_tokens: true };
  const body = JSON.stringify({ ...fields, stream: true, stream_options });
  const response = await request("v1/chat/completions", { method: "POST", body, signal }, true);
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data: {")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw failure(chunk.error);
    yield chunk;
  }
}

async function request(path, options, mayAskForKey) {
  let response;
  do {
    const headers = { "Content-Type": "application/json", ...keyHeaders() };
    response = await waitFor(fetch(path, { ...options, headers }), UNREACHABLE);
  } while (response.status === 401 && mayAskForKey && (await askForKey()));
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's may not be JSON
  throw failure(body?.error, response.status);
}

function failure(error, status) {
  if (status === 401) return Object.assign(new Error(NO_KEY), { kind: "key" });
  const message = error?.message ?? `The server answered with status ${status}.`;
  const isTooLong = status === 413 || error?.code === "context_length_exceeded";
  const kind = isTooLong ? "length" : status === 400 ? "refused" : undefined;
  return Object.assign(new Error(message), { kind });
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await waitFor(reader.read(), CUT_OFF)).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}

/** Says so while the server is silent, but never gives up: the answer may still come. */
async function waitFor(promise, messageIfFailed) {
  const warn = () => (document.getElementById("silence").textContent = overdue.size ? SILENT : "");
  const timer = setTimeout(() => {
    overdue.add(promise);
    warn();
  }, SILENCE_MS);
  try {
    return await promise;
  } catch (cause) {
    throw new Error(messageIfFailed, { cause });
  } finally {
    clearTimeout(timer);
    if (overdue.delete(promise)) warn();
  }
}
