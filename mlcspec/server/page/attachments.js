// The pictures that wait for the next message, and the three ways to add one.

import { h, patch } from "./dom.js";
import { loadPictures, readPicture, removePictures, savePictures } from "./pictures.js";
import { keepFollowing } from "./scroll.js";
import { NOT_STORED } from "./storage.js";
import { pictureView } from "./view.js";

const $ = (id) => document.getElementById(id);
let waiting = []; // their ids
let reading = Promise.resolve(); // of the files that were given last
let failures = 0;

export const attached = () => waiting;

/** Waits for the files that are being read, and gives whether all of those were attached. */
export async function whenAttached() {
  const before = failures;
  await reading;
  return failures === before;
}

export function setAttached(ids) {
  waiting = ids;
  draw();
  loadPictures(ids).then(draw);
}

/** `notify` shows a text, and `isUsed` says whether a picture is still needed. */
export function acceptPictures(notify, isUsed) {
  async function attach(file) {
    const id = await readPicture(file).catch(() => null);
    if (!id) {
      failures++;
      return notify(`${file.name} is damaged, or is not a PNG, JPEG, WebP or GIF image.`);
    }
    if (!(await savePictures([id]))) notify(NOT_STORED);
    setAttached([...waiting, id]);
  }
  function add(files) {
    notify();
    for (const file of files) reading = reading.then(() => attach(file));
    $("message").focus();
  }

  $("attach").addEventListener("click", () => $("files").click());
  $("files").addEventListener("change", () => {
    add([...$("files").files]);
    $("files").value = ""; // or choosing the same file again would be no change
  });
  addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // An office program adds a picture of the text that was copied.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    add([...files]);
  });
  addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault(); // the browser would leave the page to show the file
    add([...event.dataTransfer.files]);
  });
  $("attached").addEventListener("click", ({ target: { dataset } }) => {
    if (!dataset.id) return;
    setAttached(waiting.filter((id) => id !== dataset.id));
    removePictures([dataset.id], isUsed);
    $("message").focus();
  });
}

function draw() {
  const entry = (id, index) => {
    const label = `Remove image ${index + 1}`;
    const remove = h("button", { type: "button", "data-id": id, "aria-label": label }, "×");
    return h("li", {}, pictureView(id, index), remove);
  };
  keepFollowing(() => patch($("attached"), waiting.map(entry)));
}
