// What outlives the tab, in IndexedDB. Each turn is a record of its own, and turns are only ever added,
// so two tabs that write to one conversation make two branches and neither overwrites the other.

import { showProblem } from "./problem.js";

const STORES = ["conversations", "turns", "attachments"];
const otherTabs = new BroadcastChannel("ovenbird");
let database;

function open() {
  const request = indexedDB.open("ovenbird", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("turns", { keyPath: "id" }).createIndex("conversation", "conversation");
    request.result.createObjectStore("attachments");
  };
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Runs `work(stores)` as one transaction, and resolves to the result of the request that it returns, if any. */
async function transact(mode, work) {
  try {
    database ??= open();
    const transaction = (await database).transaction(STORES, mode);
    const request = work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request?.result;
  } catch {
    showProblem("The browser’s storage is full or turned off, so a reload would lose this conversation.");
  }
}

const read = (work) => transact("readonly", work);
const write = (work) => transact("readwrite", work);

export const onChangeElsewhere = (listener) => otherTabs.addEventListener("message", ({ data }) => listener(data));

/** Every conversation's summary, the latest first. */
export async function listSummaries() {
  const summaries = (await read(({ conversations }) => conversations.getAll())) ?? [];
  return summaries.sort((a, b) => b.updated - a.updated);
}

export const loadSummary = (id) => read(({ conversations }) => conversations.get(id));
export const loadTurns = async (id) => (await read(({ turns }) => turns.index("conversation").getAll(id))) ?? [];
export const saveTurn = (turn) => write(({ turns }) => turns.put(turn));

/** Stores `changes` to a summary with the turns that caused them. Fields that another tab changed stay. */
export async function save(summary, changes, newTurns) {
  await write(({ conversations, turns }) => {
    for (const turn of newTurns) turns.put(turn);
    const stored = conversations.get(summary.id);
    stored.onsuccess = () => conversations.put({ ...summary, ...stored.result, ...changes });
  });
  otherTabs.postMessage({ id: summary.id });
}

export async function remove(id) {
  await write(({ conversations, turns, attachments }) => {
    conversations.delete(id);
    attachments.delete(id);
    const keys = turns.index("conversation").getAllKeys(id);
    keys.onsuccess = () => keys.result.forEach((key) => turns.delete(key));
  });
  otherTabs.postMessage({ id, deleted: true });
}

/** The images of a message that is not sent yet. */
export const loadAttachments = async (key) => (await read(({ attachments }) => attachments.get(key))) ?? [];
export const saveAttachments = (key, images) => write(({ attachments }) => attachments.put(images, key));
