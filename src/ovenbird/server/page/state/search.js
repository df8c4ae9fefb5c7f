// Finding words in all conversations: their titles, system prompts, turns on every branch, reasoning and documents.
//
// The text is read into memory at the first search, without the pictures, and is kept up to date from then on.

import { textOf } from "./attachments.js";
import { oneAtATime, Signal } from "./basics.js";
import * as library from "./library.js";
import * as store from "./store.js";

const BEFORE = 24; // characters of an excerpt, on each side of the match
const AFTER = 90;

/** More text has been read. */
export const changed = new Signal();

const passages = new Map(); // lists of {turn, text, folded}, by conversation
const stale = new Set(); // conversations
const misses = { phrase: "", ids: new Set() }; // What lacks the last phrase also lacks it with a letter more.
let isAllStale = true;
let isReading = false;

export const isComplete = () => !isAllStale && !isReading && !stale.size;

/** Without case, or accents on Latin letters. The length stays, so a match has the same place in the original. */
const fold = (text) => text.replace(/[\u00c0-\u024f\u1e00-\u1eff]/g, (one) => one.normalize("NFD")[0]).toLowerCase();

function passageOf(turn, pieces) {
  const text = pieces.filter(Boolean).join("\n").normalize();
  return { turn, text, folded: fold(text) };
}

function addTurns(turns) {
  for (const { id, conversation, content, reasoning, attachments = [] } of turns) {
    const files = attachments.flatMap((attachment) => [attachment.name, textOf(attachment)]);
    if (!passages.has(conversation)) passages.set(conversation, []);
    passages.get(conversation).push(passageOf(id, [content, reasoning, ...files]));
  }
}

export const catchUp = oneAtATime(async () => {
  if (isComplete()) return;
  isReading = true;
  if (isAllStale) {
    isAllStale = false;
    passages.clear();
    stale.clear();
    for await (const turns of store.allTurns()) addTurns(turns);
  }
  for (const id of stale) {
    stale.delete(id);
    const turns = await store.loadTurns(id);
    passages.delete(id);
    addTurns(turns);
  }
  isReading = false;
  misses.ids.clear();
  changed.emit();
});

/** The latest `count` conversations that have every word, as {summary, passage, wanted}. */
export function find(query, count) {
  const phrase = fold(query.normalize()).trim();
  const words = phrase.split(/\s+/).sort((a, b) => b.length - a.length); // The longest is the likeliest to be missing.
  if (!phrase.startsWith(misses.phrase)) misses.ids.clear();
  misses.phrase = phrase;
  const found = [];
  for (const summary of library.list()) {
    if (found.length === count) break;
    if (misses.ids.has(summary.id)) continue;
    const match = matchIn(summary, phrase, words);
    if (match) found.push(match);
    else misses.ids.add(summary.id);
  }
  return found;
}

function matchIn(summary, phrase, words) {
  const title = passageOf(undefined, [summary.title]);
  const all = [title, ...(passages.get(summary.id) ?? []), passageOf(undefined, [summary.settings.system])];
  const having = (wanted) => all.find(({ folded }) => folded.includes(wanted));
  if (!words.every(having)) return undefined;
  const wanted = having(phrase) ? phrase : (words.find((word) => !title.folded.includes(word)) ?? words[0]);
  const passage = having(wanted);
  return { summary, wanted, passage: passage === title ? undefined : passage };
}

/** The text before the match, the match, and the text after it. */
export function excerptOf({ passage: { text, folded }, wanted }) {
  const start = folded.indexOf(wanted);
  const end = start + wanted.length;
  const before = start > BEFORE ? `…${text.slice(start - BEFORE, start).replace(/^\S*\s/, "")}` : text.slice(0, start);
  return [before, text.slice(start, end), text.slice(end, end + AFTER)];
}

library.listChanged.listen(() => misses.ids.clear());
store.changed.listen(({ ids }) => {
  if (ids.length === 1) stale.add(ids[0]);
  else isAllStale = true;
});
