// The conversations: the list of their summaries, and one object for each that this tab has opened.

import { newId, oneAtATime, Signal } from "./basics.js";
import { changed as conversationChanged, Conversation } from "./conversation.js";
import * as store from "./store.js";

const MAX_TITLE_LENGTH = 80;
const UNSENT = "ovenbird.unsent";

export const listChanged = new Signal();
/** Gets the conversation, and whether another tab deleted it. */
export const deleted = new Signal();

const opened = new Map(); // promises, by id
let summaries = []; // the latest first
let unsent;

export const list = () => summaries;

export const loadList = oneAtATime(async () => setList(await store.loadSummaries()));

function setList(all) {
  summaries = all.sort((a, b) => b.updated - a.updated);
  listChanged.emit();
}

/** This tab's new chat. Its model and settings outlast a reload. */
export function newChat() {
  unsent ??= new Conversation({ ...JSON.parse(sessionStorage.getItem(UNSENT)), id: newId() }, { isStored: false });
  return unsent;
}

/** Makes the new chat a conversation, with a title from `text`. */
export function begin(text, model) {
  const conversation = newChat();
  const words = text.trim().slice(0, 10 * MAX_TITLE_LENGTH).replace(/\s+/g, " ");
  const title = [...words].slice(0, MAX_TITLE_LENGTH).join("");
  Object.assign(conversation.summary, { title, updated: Date.now(), model, settings: conversation.settings });
  conversation.isStored = true;
  opened.set(conversation.id, Promise.resolve(conversation));
  unsent = undefined;
  sessionStorage.removeItem(UNSENT);
  store.add([{ summary: conversation.summary, turns: [] }]);
}

/** Resolves to undefined if there is no such conversation. */
export function open(id) {
  if (!opened.has(id)) opened.set(id, load(id));
  return opened.get(id);
}

async function load(id) {
  const [summary, turns] = await Promise.all([store.loadSummary(id), store.loadTurns(id)]);
  if (!summary) return void opened.delete(id);
  const conversation = new Conversation(summary, { isStored: true });
  conversation.absorb(turns);
  return conversation;
}

async function catchUp(id) {
  const [conversation, summary, turns] = await Promise.all([opened.get(id), store.loadSummary(id), store.loadTurns(id)]);
  if (!conversation) return;
  Object.assign(conversation.summary, summary);
  conversation.absorb(turns);
  conversationChanged.emit(conversation);
}

async function forget(id, isElsewhere) {
  const conversation = await opened.get(id);
  opened.delete(id);
  if (!conversation) return;
  conversation.isStored = false;
  deleted.emit(conversation, isElsewhere);
}

store.changed.listen(async ({ ids, isDeleted, isElsewhere, isImport }) => {
  for (const id of ids.filter((one) => opened.has(one))) {
    if (isDeleted) forget(id, isElsewhere);
    else if (isElsewhere || isImport) catchUp(id);
  }
  if (ids.length !== 1) return loadList();
  const summary = await store.loadSummary(ids[0]);
  const others = summaries.filter(({ id }) => id !== ids[0]);
  setList(summary ? [summary, ...others] : others);
});

conversationChanged.listen((conversation) => {
  if (conversation === unsent) sessionStorage.setItem(UNSENT, JSON.stringify(unsent.summary));
});
