// Pictures, by id. They are kept apart from their conversations, in IndexedDB, since a few would
// fill localStorage. As with that, the page works without it.

import { PREFIX, newId } from "./storage.js";

const SENT_AS_IS = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every request holds all of a conversation's pictures, so a larger one is scaled down.
const MOST_BYTES = 2 ** 20;
const LONGEST_SIDE = 2560;
const ABANDONED_MS = 24 * 60 * 60 * 1000;
const TABLE = "pictures"; // by id: { url, savedAt }

const urls = new Map(); // by id: a data address, or null if the picture is lost

/** Undefined until it has been loaded. */
export const urlOf = (id) => urls.get(id);

/** Gives its id. Throws if the browser cannot show the file. */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file); // upright
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const isFit = SENT_AS_IS.includes(file.type) && file.size <= MOST_BYTES && scale === 1;
  const id = newId();
  urls.set(id, isFit ? await addressOf(file) : asJpeg(bitmap, scale));
  bitmap.close();
  return id;
}

export async function loadPictures(ids) {
  for (const id of ids.filter((id) => !urls.has(id))) {
    const found = await inTable((table) => table.get(id), "readonly");
    urls.set(id, found?.result?.url ?? null);
  }
}

/** Returns whether that worked. */
export async function savePictures(ids) {
  const records = ids.filter(urlOf).map((id) => [{ url: urlOf(id), savedAt: Date.now() }, id]);
  return !records.length || Boolean(await inTable((t) => records.map((each) => t.put(...each))));
}

/** This tab keeps them, for Undo. */
export async function removePictures(ids, isUsed) {
  await loadPictures(ids);
  await inTable((table) => ids.filter((id) => !isUsed(id)).map((id) => table.delete(id)));
}

/** Those that were never sent. A recent one may be waiting in another tab's box. */
export async function removeAbandoned(isUsed) {
  const ids = (await inTable((table) => table.getAllKeys(), "readonly"))?.result ?? [];
  for (const id of ids.filter((id) => !isUsed(id))) {
    const found = await inTable((table) => table.get(id), "readonly");
    if (Date.now() - found?.result?.savedAt > ABANDONED_MS) await removePictures([id], isUsed);
  }
}

function addressOf(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onerror: reject });
    reader.onload = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });
}

function asJpeg(bitmap, scale) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

const database = new Promise((resolve, reject) => {
  const request = Object.assign(indexedDB.open(PREFIX), { onerror: reject });
  request.onupgradeneeded = () => request.result.createObjectStore(TABLE);
  request.onsuccess = () => resolve(request.result);
}).catch(() => null);

/** What `action` returns, once its requests are done. Null if storage is full or off. */
async function inTable(action, mode = "readwrite") {
  try {
    const transaction = (await database).transaction(TABLE, mode);
    const requests = action(transaction.objectStore(TABLE));
    await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
    return requests;
  } catch {
    return null;
  }
}
