// Descriptions of elements, and the one function that makes the document match them.
// A string is only ever a text node, so no text can become markup.

/** Children are descriptions, strings or lists of them. A false one keeps its siblings' places. */
export function h(tag, attributes, ...children) {
  return { tag, attributes, children: children.flat(Infinity).map((child) => child || "") };
}

const drawn = new WeakMap(); // each node's latest description

/** Changes only what differs, so that focus, selection and scrolling survive a stream. */
export function patch(parent, children) {
  let node = parent.firstChild;
  for (const child of children) {
    if (!node || drawn.get(node).tag !== child.tag) {
      const fresh = child.tag ? document.createElement(child.tag) : new Text();
      if (node) node.replaceWith(fresh);
      else parent.append(fresh);
      node = fresh;
    }
    update(node, child);
    node = node.nextSibling;
  }
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function update(node, now) {
  const before = drawn.get(node);
  if (before === now) return;
  drawn.set(node, now);
  if (!now.tag) {
    const kept = now.startsWith(node.data) ? node.length : 0;
    node.replaceData(kept, node.length, now.slice(kept));
    return;
  }
  for (const name in { ...before?.attributes, ...now.attributes }) {
    const value = now.attributes[name];
    if (value === before?.attributes[name]) continue;
    if (value === undefined) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  patch(node, now.children);
}
