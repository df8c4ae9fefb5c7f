// What outlives the tab, in IndexedDB. Each turn is a record of its own, and turns are only ever added,
// so two tabs that write to one conversation make two branches and neither overwrites the other.

import { Signal } from "./basics.js";
import * as tabs from "./tabs.js";
import { upgradeDatabase } from "./upgrade.js";

const VERSION = 2;
const STORES = ["conversations", "turns", "attachments"];
const BATCH = 250; // turns, which may have pictures

/** Gets {ids, isDeleted, isImport, isElsewhere} after a change to those conversations, by this tab or another. */
export const changed = new Signal();
/** Gets a sentence for the user. */
export const failed = new Signal();

let database;

function open() {
  const request = indexedDB.open("ovenbird", VERSION);
  const createTurns = () => request.result.createObjectStore("turns", { keyPath: ["conversation", "id"] });
  request.onupgradeneeded = ({ oldVersion }) => {
    if (oldVersion === 1) return upgradeDatabase(request.transaction, createTurns);
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("attachments");
    createTurns();
  };
  request.onblocked = () => failed.emit("An older version of this page is open in another tab. Close or reload it.");
  return new Promise((resolve, reject) => {
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      request.result.onversionchange = () => location.reload(); // A newer page is waiting to upgrade it.
      resolve(request.result);
    };
  });
}

/** Runs `work(stores)` as one transaction, and resolves to what that returns, or to undefined if it failed. */
async function transact(mode, work) {
  try {
    database ??= open();
    const transaction = (await database).transaction(STORES, mode);
    const value = work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return value instanceof IDBRequest ? value.result : value;
  } catch {
    failed.emit("The browser’s storage is full or turned off, so a reload would lose what is new.");
  }
}

const read = (work) => transact("readonly", work);
const write = (work) => transact("readwrite", work);
const turnsOf = (id) => IDBKeyRange.bound([id], [id, []]); // An array sorts after every string.

function announce(change) {
  tabs.tell("stored", change);
  changed.emit(change);
}

tabs.hear("stored", (change) => changed.emit({ ...change, isElsewhere: true }));

export const loadSummaries = async () => (await read(({ conversations }) => conversations.getAll())) ?? [];
export const loadSummary = (id) => read(({ conversations }) => conversations.get(id));
export const loadTurns = async (id) => (await read(({ turns }) => turns.getAll(turnsOf(id)))) ?? [];

/** Yields every turn of every conversation, in batches, so that the page stays responsive. */
export async function* allTurns() {
  let rest = null;
  while (true) {
    const batch = await read(({ turns }) => turns.getAll(rest, BATCH));
    if (!batch?.length) return;
    yield batch;
    rest = IDBKeyRange.lowerBound([batch.at(-1).conversation, batch.at(-1).id], true);
  }
}

/** Stores each {summary, turns}. What is there already stays. Resolves to {conversations, turns} that were new. */
export async function add(given, { isImport } = {}) {
  const added = await write(({ conversations, turns }) => {
    const counts = { conversations: 0, turns: 0 };
    for (const { summary, turns: all } of given) {
      conversations.getKey(summary.id).onsuccess = ({ target }) => {
        if (target.result !== undefined) return;
        conversations.put(summary);
        counts.conversations += 1;
      };
      turns.getAllKeys(turnsOf(summary.id)).onsuccess = ({ target }) => {
        const known = new Set(target.result.map(([, id]) => id));
        const missing = all.filter(({ id }) => !known.has(id));
        for (const turn of missing) turns.put(turn);
        counts.turns += missing.length;
      };
    }
    return counts;
  });
  announce({ ids: given.map(({ summary }) => summary.id), isImport });
  return added;
}

/** Stores `changes` to a summary, and turns. Fields that another tab changed stay, and so does its deletion. */
export async function save(id, changes, changedTurns) {
  await write(({ conversations, turns }) => {
    conversations.get(id).onsuccess = ({ target: { result: stored } }) => {
      if (!stored) return;
      conversations.put({ ...stored, ...changes });
      for (const turn of changedTurns) turns.put(turn);
    };
  });
  announce({ ids: [id] });
}

/** For a reply that is growing. It commits without waiting for an answer, so it works as the tab closes. */
export function saveTurn(turn) {
  return write(({ turns }) => turns.put(turn).transaction.commit());
}

export async function remove(id) {
  await write(({ conversations, turns }) => {
    conversations.delete(id);
    turns.delete(turnsOf(id));
  });
  announce({ ids: [id], isDeleted: true });
}

/** The attachments of a message that is not sent yet. */
export const loadAttachments = async (name) => (await read(({ attachments }) => attachments.get(name))) ?? [];
export const saveAttachments = (name, all) => write(({ attachments }) => attachments.put(all, name));
export const removeAttachments = (name) => write(({ attachments }) => attachments.delete(name));
