// How a turn looks.

import { h } from "./dom.js";
import { markdown } from "./markdown.js";
import { Passage } from "./passage.js";
import { urlOf } from "./pictures.js";
import { hasText, isAnswered } from "./turn.js";

const ENDINGS = { stopped: "Stopped.", length: "Cut short: the context is full." };

/** What there is to say about a turn that has ended. */
export function noteOn(turn) {
  const ending = ENDINGS[turn.ending] ?? "";
  if (isAnswered(turn)) return ending;
  const cause = ending || (turn.error ? "" : "The model's answer was empty.");
  return `${cause} This message has no answer, so it is left out of later requests.`.trim();
}

/** `busy`: a request for this turn is under way. In a retry, the turn is still the old one. */
export function turnView(turn, { coloured, last, busy }) {
  const writing = !turn.ending;
  const thinking = writing && !isAnswered(turn);
  const waiting = writing ? !hasText(turn) : busy;
  const note = waiting ? "Reading…" : !writing && noteOn(turn);
  const prose = ({ text, marks }, growing) =>
    markdown(new Passage(text, coloured ? marks : "", growing));
  return h(
    "article",
    { "aria-busy": busy },
    h("h2", { class: "visually-hidden" }, "You"),
    turn.pictures?.length && h("div", { class: "pictures" }, turn.pictures.map(pictureView)),
    turn.question.trim() && h("p", { class: "question", dir: "auto" }, turn.question),
    h("h2", { class: "visually-hidden" }, "The model"),
    turn.reasoning.text.trim() &&
      h(
        "details",
        {},
        h("summary", {}, thinking ? "Thinking…" : "Reasoning"),
        h("div", { class: "reasoning prose", dir: "auto" }, prose(turn.reasoning, thinking)),
      ),
    h("div", { class: "answer prose", dir: "auto" }, prose(turn.answer, writing)),
    turn.error && h("p", { class: "error" }, turn.error),
    note && h("p", { class: "note" }, note),
    h(
      "div",
      { class: "stats" },
      coloured && legend(turn.counts ?? {}),
      rates(turn.rates ?? {}),
      !busy &&
        h(
          "span",
          { class: "actions" },
          isAnswered(turn) && action("Copy"),
          last && action("Retry"),
        ),
    ),
  );
}

export function pictureView(id, index) {
  const [src, alt] = [urlOf(id), `Image ${index + 1}`];
  if (src === null) return h("p", { class: "note" }, `${alt} is no longer stored.`);
  return h("img", { src, alt });
}

function legend(counts) {
  const entries = Object.entries(counts).map(([source, count]) =>
    h("span", { class: `token ${source}` }, `${source} ${count}`),
  );
  return Object.values(counts).some(Boolean) && h("span", { class: "legend" }, entries);
}

function rates({ tokens, seconds, rounds, estimated }) {
  if (!(tokens && seconds && rounds)) return;
  const figure = (value, unit) => h("span", {}, h("b", {}, estimated && "≈", value), unit);
  return h(
    "span",
    { class: "rates" },
    figure((tokens / seconds).toFixed(1), " tokens/s"),
    figure((tokens / rounds).toFixed(2), " tokens a round"),
  );
}

function action(name) {
  return h("button", { type: "button", "data-action": name.toLowerCase() }, name);
}
