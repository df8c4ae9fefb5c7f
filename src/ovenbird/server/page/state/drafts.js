// What is typed or attached but not sent. A draft has a place: a conversation's id, NEW_CHAT, or the id of a turn that
// is being edited.
//
// Each draft belongs to one tab, and is stored under a name of its own, so no tab writes over another's. Its text is in
// Web Storage, which writes at once: the tab's copy is for a reload, and the shared one lets the next tab take the
// draft over when this one has closed.

import { checkCount, readAttachment } from "./attachments.js";
import { newId, Signal } from "./basics.js";
import * as store from "./store.js";
import * as tabs from "./tabs.js";

export const NEW_CHAT = "new";
const PREFIX = "ovenbird.draft.";

/** For any change but typing. */
export const changed = new Signal();
/** Gets the error, and the file if one caused it. */
export const failed = new Signal();

const held = new Map(); // by place

class Draft {
  text = "";
  attachments = [];
  /** The files that are still being read. */
  unread = [];
  /** Whether the user has pressed Send, and the message waits for its files. */
  isWaiting = false;
  #reading = Promise.resolve();

  constructor(place, name = `${place}.${newId()}`) {
    this.place = place;
    this.name = name;
    held.set(place, this);
  }

  get isEmpty() {
    return !this.text && !this.attachments.length && !this.unread.length;
  }

  setText(text) {
    this.text = text;
    if (this.isEmpty) return erase(this.name);
    try {
      sessionStorage.setItem(PREFIX + this.name, text);
      localStorage.setItem(PREFIX + this.name, text);
    } catch {
      failed.emit(new Error("This text is too long for the browser to keep, so a reload would lose it."));
    }
  }

  setAttachments(attachments) {
    this.attachments = attachments;
    store.saveAttachments(this.name, attachments);
    this.setText(this.text);
    changed.emit();
  }

  /** Files are read one by one, so they keep their order. */
  attach(file) {
    this.unread.push(file);
    changed.emit();
    this.#reading = this.#reading.then(async () => {
      let added = [];
      try {
        checkCount(this.attachments.length + 1);
        added = [await readAttachment(file)];
      } catch (error) {
        this.isWaiting = false; // The message must not go without it.
        failed.emit(error, file);
      }
      this.unread.shift();
      this.setAttachments([...this.attachments, ...added]);
    });
  }

  /** Resolves, once no file is left to read, to whether all could be read. */
  async waitForFiles() {
    this.isWaiting = true;
    changed.emit();
    while (this.unread.length) await this.#reading;
    const isWhole = this.isWaiting;
    this.isWaiting = false;
    changed.emit();
    return isWhole;
  }

  /** Under a new name. Whatever has the old one is left as it is. */
  storeAnew() {
    sessionStorage.removeItem(PREFIX + this.name);
    this.name = `${this.place}.${newId()}`;
    this.setAttachments(this.attachments);
  }

  moveTo(place) {
    this.discard();
    this.place = place;
    held.set(place, this);
    this.storeAnew();
  }

  discard() {
    held.delete(this.place);
    erase(this.name);
  }
}

export const has = (place) => held.has(place);
export const at = (place) => held.get(place) ?? new Draft(place);

const placeOf = (name) => name.split(".")[0];
const isVacant = (place) => held.get(place)?.isEmpty ?? true;

function storedNames(storage, places) {
  const keys = Object.keys(storage).filter((key) => key.startsWith(PREFIX));
  return keys.map((key) => key.slice(PREFIX.length)).filter((name) => places.includes(placeOf(name)));
}

function erase(name) {
  sessionStorage.removeItem(PREFIX + name);
  localStorage.removeItem(PREFIX + name);
  store.removeAttachments(name);
}

async function takeOver(name) {
  const attachments = await store.loadAttachments(name);
  const text = sessionStorage.getItem(PREFIX + name) ?? localStorage.getItem(PREFIX + name);
  if (text === null || !isVacant(placeOf(name))) return;
  Object.assign(new Draft(placeOf(name), name), { attachments }).setText(text);
  changed.emit();
}

/** Brings back the drafts that this tab had at these places before a reload. */
export async function restore(places) {
  for (const name of storedNames(sessionStorage, places)) await takeOver(name);
}

/** Takes over the drafts that closed tabs left at these places. */
export async function inherit(places) {
  const names = storedNames(localStorage, places).filter((name) => isVacant(placeOf(name)));
  if (!names.length) return;
  const taken = (await tabs.ask("drafts")).flat();
  for (const name of names.filter((one) => !taken.includes(one))) await takeOver(name);
}

export function eraseAll(places) {
  for (const place of places) held.get(place)?.discard();
  storedNames(localStorage, places).forEach(erase);
}

/** Adds this tab's drafts at these places to that of the new chat. Returns whether there were any. */
export function rescue(places) {
  const rescued = places.filter((place) => !isVacant(place)).map(at);
  if (!rescued.length) return false;
  const all = [at(NEW_CHAT), ...rescued];
  at(NEW_CHAT).text = all.map(({ text }) => text).filter(Boolean).join("\n\n");
  at(NEW_CHAT).setAttachments(all.flatMap(({ attachments }) => attachments));
  for (const draft of rescued) draft.discard();
  return true;
}

tabs.answer("drafts", () => [...held.values()].map(({ name }) => name));

// Another tab has changed a draft of this one: it is a duplicate of this tab, or took a sleeping tab for a closed one.
addEventListener("storage", ({ key }) => {
  [...held.values()].find(({ name }) => key === PREFIX + name)?.storeAnew();
});
