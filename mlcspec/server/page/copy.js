// Copy buttons.

/** `shown` is the element that shows `text`. */
export async function copy(button, text, shown) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain HTTP from another machine, a page may copy only what is selected.
    getSelection().selectAllChildren(shown);
    copied = document.execCommand("copy");
  }
  const label = button.firstChild;
  button.dataset.label ??= label.data;
  label.data = copied ? "Copied" : "Selected";
  setTimeout(() => (label.data = button.dataset.label), 1500);
}
