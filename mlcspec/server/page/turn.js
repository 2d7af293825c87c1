// A question and its answer, as plain data that can be stored.

import { marksOf } from "./passage.js";
import { urlOf } from "./pictures.js";
import { CUT_OFF } from "./server.js";

export function newTurn(question, pictures) {
  return {
    question,
    pictures, // their ids. Earlier releases stored turns without this
    reasoning: { text: "", marks: "" },
    answer: { text: "", marks: "" },
    counts: { draft: 0, lookup: 0, model: 0 }, // of every token, also those that have no text
    rates: null, // { tokens, seconds, rounds }, all counted after the first token
    ending: null, // a finish_reason, "stopped" or "error"; null while the model writes
    error: "",
  };
}

export const isAnswered = (turn) => Boolean(turn.answer.text.trim());
export const hasText = (turn) => isAnswered(turn) || Boolean(turn.reasoning.text.trim());

/** A turn with no answer is left out, and says so: its question may be what went wrong. */
export function messagesOf(system, turns, asked) {
  const history = turns.filter(isAnswered).flatMap((turn) => [
    questionOf(turn),
    { role: "assistant", content: turn.answer.text },
  ]);
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  return [...opening, ...history, questionOf(asked)];
}

/** Its pictures have been loaded. */
function questionOf({ question, pictures = [] }) {
  const urls = pictures.map(urlOf).filter(Boolean);
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...images, { type: "text", text: question }] : question;
  return { role: "user", content };
}

/** Fills the turn from a stream of chunks, and calls `changed` after each. */
export async function readAnswer(turn, chunks, changed) {
  let started, ending;
  for await (const { choices, usage } of chunks) {
    for (const { delta, tokens, guessed_by: sources, finish_reason } of choices) {
      const marks = (tokens ?? []).map(marksOf).join("");
      const reasoning = delta.reasoning_content ?? "";
      extend(turn.reasoning, reasoning, marks);
      extend(turn.answer, delta.content ?? "", marks.slice(reasoning.length));
      for (const source of sources ?? []) turn.counts[source ?? "model"]++;
      if (started) turn.rates = estimate(turn.rates, sources ?? [], started);
      else if (sources?.length) started = performance.now();
      ending ??= finish_reason;
    }
    if (usage) {
      const {
        decode_tokens: tokens,
        decode_tokens_per_s: speed,
        verify_rounds: rounds,
      } = usage.extra;
      turn.rates = { tokens, seconds: tokens / speed, rounds };
    }
    changed();
  }
  if (!ending) throw new Error(CUT_OFF);
  turn.ending = ending;
}

function extend(part, text, marks) {
  part.text += text;
  part.marks += marks.slice(0, text.length).padEnd(text.length);
}

/** Stands in until the server's own figures come. Each round ends in one token of the model's. */
function estimate(rates, sources, started) {
  return {
    tokens: (rates?.tokens ?? 0) + sources.length,
    seconds: (performance.now() - started) / 1000,
    rounds: (rates?.rounds ?? 0) + sources.filter((source) => !source).length,
    estimated: true,
  };
}
