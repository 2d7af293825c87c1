// Markdown's blocks, as models write them: indentation is forgiven, and HTML is just text.
//
// A reader looks at `lines[at]`. If its kind of block starts there, it returns the block and the
// index of the line after it.

import { h } from "./dom.js";
import { inline } from "./inline.js";
import { Passage } from "./passage.js";

const MAX_DEPTH = 12; // of quotes and lists: a model stuck in a loop must not exhaust the stack

const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})[ \t]+/;
const RULE = /^\s*([-*_])(?:\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])(?:[ \t]+|$)/;
const COLUMN = /^(:?)-+(:?)$/;
const UNDECIDED = /^(?:[\s`~#>*_|:=+-]*|\s*\d{1,3})$/; // may yet become any of those

export function markdown(passage) {
  const lines = passage.split(/\r?\n/g);
  if (passage.growing && lines.length > 1 && UNDECIDED.test(lines.at(-1).text)) {
    lines.pop();
    lines.at(-1).growing = true;
  }
  return blocks(lines, 0);
}

function blocks(lines, depth) {
  const readers = [
    code,
    heading,
    rule,
    ...(depth < MAX_DEPTH ? [quote, list] : []),
    table,
    paragraph,
  ];
  const found = [];
  for (let at = 0; (at = seek(lines, at, (text) => text.trim())) < lines.length;) {
    let result;
    readers.some((read) => (result = read(lines, at, depth)));
    found.push(result.block);
    at = result.end;
  }
  return found;
}

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at].text) ?? [];
  if (!fence) return;
  const closes = (text) => /^(`+|~+)$/.test(text.trim()) && text.includes(fence);
  const end = seek(lines, at + 1, (text) => closes(text) && indentOf(text) < indent.length + 4);
  const body = Passage.fromLines(lines.slice(at + 1, end).map(dedent(indent.length)));
  const copy = h("button", { type: "button", "data-action": "copy-code" }, "Copy code");
  const block = h(
    "figure",
    {},
    h("figcaption", {}, h("span", {}, language), copy),
    h("pre", { tabindex: 0, dir: "ltr" }, h("code", {}, body.verbatim())),
  );
  return { block, end: end + 1 };
}

function heading(lines, at) {
  const [prefix = "", hashes = "#"] = HEADING.exec(lines[at].text) ?? [];
  const underlined = /^={3,}\s*$/.test(lines[at + 1]?.text ?? "");
  if (!prefix && !underlined) return;
  const level = Math.min(hashes.length + 2, 6); // the page has the h1, and each message an h2
  const block = h(`h${level}`, {}, inline(lines[at].slice(prefix.length)));
  return { block, end: at + (underlined ? 2 : 1) };
}

function rule(lines, at) {
  if (RULE.test(lines[at].text)) return { block: h("hr", {}), end: at + 1 };
}

function quote(lines, at, depth) {
  const end = seek(lines, at, (text) => !QUOTE.test(text));
  if (end === at) return;
  const inner = lines.slice(at, end).map((line) => line.slice(QUOTE.exec(line.text)[0].length));
  return { block: h("blockquote", {}, blocks(inner, depth + 1)), end };
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at].text);
  if (!first) return;
  const items = [];
  let item;
  while ((item = ITEM.exec(lines[at]?.text ?? "")) && !item[2] === !first[2]) {
    if (RULE.test(lines[at].text)) break;
    const [prefix, indent, number] = item;
    const end = seek(lines, at + 1, (text) => text.trim() && indentOf(text) <= indent.length);
    const rest = lines.slice(at + 1, end).map(dedent(prefix.length));
    const inner = blocks([lines[at].slice(prefix.length), ...rest], depth + 1);
    // The model's own numbers are kept, unless it numbers every item alike.
    items.push(h("li", { value: items.length && number === first[2] ? undefined : number }, inner));
    at = end;
  }
  return { block: h(first[2] ? "ol" : "ul", {}, items), end: at };
}

function table(lines, at) {
  const columns = columnsOf(lines, at);
  if (!columns) return;
  const end = seek(lines, at + 2, (text) => !text.includes("|"));
  const cell = (tag) => (content, index) => h(tag, { class: columns[index] }, inline(content));
  const row = (tag) => (line) => h("tr", {}, cellsOf(line).map(cell(tag)));
  const head = h("thead", {}, row("th")(lines[at]));
  const body = h("tbody", {}, lines.slice(at + 2, end).map(row("td")));
  return { block: h("div", { class: "table", tabindex: 0 }, h("table", {}, head, body)), end };
}

/** Each column's alignment, if `lines[at]` heads a table. */
function columnsOf(lines, at) {
  if (lines[at].growing && lines[at].text.startsWith("|")) return [];
  if (!lines[at].text.includes("|") || !lines[at + 1]?.text.includes("|")) return;
  const rules = cellsOf(lines[at + 1]).map((cell) => COLUMN.exec(cell.text));
  if (!rules.length || !rules.every(Boolean)) return;
  return rules.map(([, left, right]) => (right ? (left ? "centre" : "right") : undefined));
}

function cellsOf(line) {
  const cells = line.split(/(?<!\\)\|/g).map((cell) => cell.trim());
  return cells.slice(cells[0].text ? 0 : 1, cells.at(-1).text ? undefined : -1);
}

function paragraph(lines, at) {
  const interrupts = (text) =>
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(text));
  const end = seek(
    lines,
    at + 1,
    (text, i) => !text.trim() || interrupts(text) || columnsOf(lines, i),
  );
  return { block: h("p", {}, inline(Passage.fromLines(lines.slice(at, end)))), end };
}

/** The first line from `at` on that passes the test, or else the end. */
function seek(lines, at, test) {
  while (at < lines.length && !test(lines[at].text, at)) at++;
  return at;
}

const indentOf = (text) => text.length - text.trimStart().length;
const dedent = (width) => (line) => line.slice(Math.min(width, indentOf(line.text)));
