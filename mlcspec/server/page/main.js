// The conversation, and what each control does to it.

import { acceptPictures, attached, setAttached, whenAttached } from "./attachments.js";
import {
  findChat,
  followOtherTabs,
  latestFirst,
  newChat,
  picturesOf,
  rememberSettings,
  removeChat,
  saveChat,
} from "./chats.js";
import { copy } from "./copy.js";
import { patch } from "./dom.js";
import { checkSettings, drawList, drawSettings, modelOf, setModels, showPanel } from "./panel.js";
import { loadPictures, removeAbandoned, removePictures, savePictures, urlOf } from "./pictures.js";
import { keepFollowing, scrollToEnd } from "./scroll.js";
import { chatChunks, chatModels } from "./server.js";
import { NOT_STORED, thisTab } from "./storage.js";
import { hasText, isAnswered, messagesOf, newTurn, readAnswer } from "./turn.js";
import { noteOn, turnView } from "./view.js";

// The browser often shares its cores with the model, so a long answer is drawn less often.
const SHORTEST_PAUSE_MS = 50;
const PAUSE_PER_DRAW = 10;

const $ = (id) => document.getElementById(id);
const touch = matchMedia("(pointer: coarse)");

let chat = findChat(thisTab.load("open-chat")) ?? newChat();
const deleted = []; // the conversations that Undo can bring back
let views = []; // one for each turn
let running = null; // the AbortController of the answer that is being written
let frame = null; // the timer of the next draw
let drawMs = 0;

/** Answers the question as turn `index`. An answer that is there stays until new text arrives. */
async function ask({ question, pictures = [] }, index) {
  const asked = chat; // another may be opened meanwhile
  const { turns: conversation, settings } = asked;
  const fields = {
    model: modelOf(settings) || undefined,
    temperature: settings.temperature === "" ? undefined : Number(settings.temperature),
  };
  settings.model = fields.model ?? "";
  asked.usedAt = Date.now();
  const turn = newTurn(question, pictures);
  const old = conversation[index];
  conversation[index] = old && hasText(old) ? { ...old, error: "" } : turn;
  const controller = (running = new AbortController());
  notify();
  $("status").textContent = "The model is answering.";
  if (!touch.matches) $("message").focus(); // a phone's keyboard would cover the answer
  store(asked);
  draw();
  scrollToEnd();

  let listed, failure;
  try {
    await loadPictures(picturesOf(asked));
    fields.messages = messagesOf(settings.system, conversation.slice(0, index), turn);
    await readAnswer(turn, chatChunks(fields, controller.signal), () => {
      listed ??= showModels(); // the server may have been restarted with others
      if (hasText(turn)) conversation[index] = turn;
      drawLastSoon();
    });
  } catch (error) {
    failure = controller.signal.aborted ? null : error;
    turn.ending = failure ? "error" : "stopped";
    turn.error = failure?.message ?? "";
  }
  controller.abort(); // a stream that reported an error may still be open
  running = null;

  if (conversation[index] !== turn) {
    const wasEmpty = !failure && turn.ending !== "stopped";
    conversation[index].error = wasEmpty ? "The model's new answer was empty." : turn.error;
  } else if (failure?.kind === "length" && !hasText(turn)) {
    conversation.pop();
    returnToBox(turn);
    explainLength(turn, failure);
  } else if (failure?.kind === "refused" && pictures.length) {
    conversation.pop();
    returnToBox(turn); // where they can be taken off
    notify(failure.message);
  }
  if (failure?.kind === "key") notify("", "enter-key");
  if (!deleted.includes(asked)) store(asked);
  draw();
  announce(asked === chat && conversation[index]);
}

function returnToBox({ question, pictures }) {
  $("message").value = [question, $("message").value].filter(Boolean).join("\n\n");
  fitMessage();
  setAttached([...pictures, ...attached()]);
}

/** For a question that did not fit. The greater part of the prompt gets the blame. */
function explainLength({ question, pictures }, failure) {
  const history = chat.turns.filter(isAnswered).map((turn) => turn.question + turn.answer.text);
  const text =
    history.join("").length > question.length && !pictures.length
      ? "This conversation is full: the model's context has no room for your message."
      : `Your message is too long, so it is back in the box. ${failure.message}`;
  notify(text, history.length ? "start-anew" : undefined);
}

/** Shows a notice, and the button with that id. With no arguments, clears both. */
function notify(text = "", button) {
  $("notice").textContent = text;
  for (const id of ["start-anew", "enter-key"]) $(id).hidden = id !== button;
}

/** For screen readers. */
function announce(turn) {
  const answer = turn && $("turns").lastChild.querySelector(".answer").innerText;
  $("status").textContent = turn ? [answer, turn.error, noteOn(turn)].join(" ").trim() : "";
}

async function send() {
  if (!(await whenAttached())) return;
  const [question, pictures] = [$("message").value, attached()];
  if (running || !(question.trim() || pictures.length) || !checkSettings()) return;
  setAttached([]);
  $("message").value = "";
  fitMessage();
  ask({ question, pictures }, chat.turns.length);
}

function switchTo(other) {
  if (other !== chat) running?.abort();
  chat = other;
  notify();
  showPanel(false);
  drawSettings(chat.settings);
  draw();
  scrollToEnd();
  saveState();
  $("message").focus();
}

function draw(from = 0) {
  const [coloured, { turns }] = [$("colours").checked, chat];
  views = turns.map((turn, index) => {
    const last = index === turns.length - 1;
    const busy = last && Boolean(running);
    return index < from ? views[index] : turnView(turn, { coloured, last, busy });
  });
  keepFollowing(() => {
    patch($("turns"), views);
    $("send").textContent = running ? "Stop" : "Send";
  });
  if (!from) drawList(chat);
  $("undo").hidden = !deleted.length;
  const unloaded = picturesOf(chat).filter((id) => urlOf(id) === undefined);
  if (unloaded.length) loadPictures(unloaded).then(() => draw());
}

function isUsed(picture) {
  return [...attached(), ...latestFirst().flatMap(picturesOf)].includes(picture);
}

function drawLastSoon() {
  const pause = Math.max(SHORTEST_PAUSE_MS, PAUSE_PER_DRAW * drawMs);
  frame ??= setTimeout(() => {
    frame = null;
    const start = performance.now();
    draw(Math.max(chat.turns.length - 1, 0));
    drawMs = performance.now() - start;
  }, pause);
}

function fitMessage() {
  keepFollowing(() => {
    $("message").style.height = "auto";
    $("message").style.height = `${$("message").scrollHeight}px`;
  });
}

function store(changed) {
  if (!saveChat(changed)) notify(NOT_STORED);
}

function saveState() {
  const [message, coloured] = [$("message").value, $("colours").checked];
  thisTab.save("controls", { message, coloured, pictures: attached() });
  thisTab.save("open-chat", chat.id);
  if (running && !running.signal.aborted) store(chat);
}

function changeSetting({ target }) {
  chat.settings[target.id] = target.value;
  rememberSettings(chat);
  store(chat);
}

/** In the background, a failure is left for the next message to report. */
async function showModels({ inBackground = true } = {}) {
  try {
    setModels(await chatModels({ mayAskForKey: !inBackground }));
    drawSettings(chat.settings);
    if (!$("enter-key").hidden) notify();
  } catch (error) {
    if (!inBackground) notify(error.message, error.kind === "key" ? "enter-key" : undefined);
  }
}

const actions = {
  open: (button) => switchTo(findChat(button.dataset.id)),
  delete(button) {
    const gone = findChat(button.dataset.id);
    if (gone === chat) switchTo(newChat());
    deleted.push(gone);
    removeChat(gone);
    removePictures(picturesOf(gone), isUsed);
    draw();
  },
  retry: () => checkSettings() && ask(chat.turns.at(-1), chat.turns.length - 1),
  copy(button) {
    const article = button.closest("article");
    const turn = chat.turns[[...$("turns").children].indexOf(article)];
    copy(button, turn.answer.text, article.querySelector(".answer"));
  },
  "copy-code"(button) {
    const code = button.closest("figure").querySelector("code");
    copy(button, code.textContent, code);
  },
};

// The first click of two changes what a button does, or which button is there.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
for (const id of ["turns", "chats"]) {
  $(id).addEventListener("click", ({ target }) => actions[target.dataset.action]?.(target));
}
for (const id of ["new-chat", "start-anew"]) {
  $(id).addEventListener("click", () => switchTo(newChat()));
}
for (const id of ["model", "system", "temperature"]) $(id).addEventListener("input", changeSetting);
$("undo").addEventListener("click", () => {
  switchTo(deleted.pop());
  store(chat);
  savePictures(picturesOf(chat));
  draw();
});
$("enter-key").addEventListener("click", () => showModels({ inBackground: false }));
$("colours").addEventListener("change", () => draw());
$("message").addEventListener("input", fitMessage);
$("message").addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter adds a line.
  if (event.key !== "Enter" || event.shiftKey || touch.matches) return;
  if (event.isComposing || event.keyCode === 229) return; // Enter chose a word in an input method
  event.preventDefault();
  send();
});
$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !$("key-dialog").open) running?.abort();
});
addEventListener("focus", () => showModels());
// Leaving cuts the stream, which must not look like the server's failure.
addEventListener("beforeunload", () => {
  saveState();
  running?.abort();
});
document.addEventListener("visibilitychange", saveState); // the one event that phones always send
acceptPictures(notify, isUsed);
followOtherTabs(
  () => running && chat,
  (id) => {
    if (id === chat.id) {
      chat = findChat(id) ?? newChat();
      drawSettings(chat.settings);
      draw();
    } else drawList(chat);
  },
);

const controls = thisTab.load("controls");
$("message").value ||= controls?.message ?? "";
$("colours").checked = controls?.coloured;
setAttached(controls?.pictures ?? []);
removeAbandoned(isUsed);
fitMessage();
drawSettings(chat.settings);
draw();
showModels({ inBackground: false });
