// Markdown within a block: code, links and emphasis. What the model has opened and not yet closed
// is shown as if closed while it writes, and as plain text if it never closes it.

import { h } from "./dom.js";

const MAX_DEPTH = 8;
const SAFE_LINK = /^(?:https?:\/\/|mailto:)/i;

const SYNTAX = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`+)(?:(?<code>[^`]|[^`][^]*?[^`])\k<ticks>(?!`))?/,
    /!?\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))*)(?: "[^"]*")?(?<closed>\)|$)/,
    /<(?<bracketed>https?:\/\/[^\s<>]+)>/,
    /(?<bare>https?:\/\/(?:[^\s<>()[\]"`*\u3000-\uffff]|\(\w*\))+(?<![.,:;!?'_~]))/,
    /(?<run>\*+|_+|~~)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

// `glue`: a neighbour that makes the delimiter part of a word or a sum, as in a_b, 2*3 and x**2.
const EMPHASIS = {
  "*": { tag: "em", glue: /[a-z\d]/i },
  "**": { tag: "strong", glue: /\d/ },
  _: { tag: "em", glue: /[\p{L}\d]/u },
  __: { tag: "strong", glue: /[\p{L}\d]/u },
  "~~": { tag: "del", glue: /\d/ },
};

export function inline(passage, linked = false) {
  const spans = new Spans();
  let done = 0;
  for (const { 0: whole, index, groups } of passage.text.matchAll(SYNTAX)) {
    spans.add(passage.slice(done, index).verbatim());
    done = index + whole.length;
    if (groups.run) {
      spans.delimit(passage, index, done);
    } else if (groups.ticks && !groups.code && passage.growing) {
      spans.add(done < passage.text.length && h("code", {}, passage.slice(done).verbatim()));
      return spans.finish(true);
    } else {
      const source = passage.slice(index, done);
      spans.add(atom(source, groups, linked) ?? source.verbatim());
    }
  }
  spans.add(passage.slice(done).verbatim());
  return spans.finish(passage.growing);
}

function atom(source, { escaped, ticks, code, label, target, closed, bracketed, bare }, linked) {
  if (escaped) return source.slice(1).verbatim();
  if (code) return h("code", {}, source.slice(ticks.length, -ticks.length).trim().verbatim());
  if (linked) return;
  if (bare) return link(bare, source.verbatim());
  if (bracketed) return link(bracketed, source.slice(1, -1).verbatim());
  if (label === undefined) return;
  // An image becomes a link too: loading it would tell its host what the model chose to say.
  const start = source.text.indexOf("[") + 1;
  const content = label ? inline(source.slice(start, start + label.length), true) : target;
  if (closed) return link(target, content);
  if (source.growing) return content;
}

function link(href, content) {
  if (!SAFE_LINK.test(href)) return;
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}

/** The emphases that are open, outermost first. */
class Spans {
  #open = [{ children: [] }];

  add(child) {
    if (child) this.#open.at(-1).children.push(child);
  }

  /** A run of delimiters closes what it can. The rest of it opens, or is text. */
  delimit(passage, start, end) {
    let run = passage.slice(start, end);
    const [before, after] = [passage.text[start - 1] ?? " ", passage.text[end] ?? " "];
    const { glue } = EMPHASIS[run.text.slice(0, 2)];
    const matches = ({ opener }) => opener && run.text.startsWith(opener.text);
    while (before.trim() && !glue.test(after) && this.#open.some(matches)) {
      while (!matches(this.#open.at(-1))) this.#close(false);
      run = run.slice(this.#open.at(-1).opener.text.length);
      this.#close(true);
    }
    while (run.text && after.trim() && !glue.test(before) && this.#open.length <= MAX_DEPTH) {
      const width = run.text.length % 2 || 2;
      this.#open.push({ opener: run.slice(0, width), children: [] });
      run = run.slice(width);
    }
    if (!run.growing) this.add(run.verbatim());
  }

  finish(emphasised) {
    while (this.#open.length > 1) this.#close(emphasised);
    return this.#open[0].children;
  }

  #close(emphasised) {
    const { opener, children } = this.#open.pop();
    this.add(
      emphasised ? h(EMPHASIS[opener.text].tag, {}, children) : [opener.verbatim(), children],
    );
  }
}
