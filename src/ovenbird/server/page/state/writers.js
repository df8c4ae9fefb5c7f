// Which conversations have a reply being written, by this tab or another. Each has one writer at a time.
//
// The writing tab sends the others each state of its reply. If it falls silent they ask for it, and then give it up.

import { Signal } from "./basics.js";
import * as library from "./library.js";
import * as tabs from "./tabs.js";

const ASK_AFTER_SECONDS = 2;
const GIVE_UP_AFTER_SECONDS = 10;

/** Gets the conversation whose writing has begun or ended. */
export const changed = new Signal();
/** Gets the reply that has grown, or is waiting for something else. */
export const grew = new Signal();

const here = new Map(); // {reply, waiting, stop}, by conversation
const elsewhere = new Map(); // {reply, waiting, timers}, likewise

/** {reply, waiting}, or undefined. `waiting` is {text, since, progress} until the first token. */
export const of = (id) => here.get(id) ?? elsewhere.get(id);

export function stop(id) {
  if (here.has(id)) here.get(id).stop();
  else tabs.tell("stop", id);
}

export function begin(conversation, writer) {
  here.set(conversation.id, writer);
  share(writer);
  changed.emit(conversation);
}

export const share = ({ reply, waiting }) => tabs.tell("writing", { reply, waiting });

export function end(conversation) {
  tabs.tell("written", here.get(conversation.id).reply);
  here.delete(conversation.id);
  changed.emit(conversation);
}

/** A reply that failed or was stopped before its first token is taken back. */
export const isVoid = ({ content, reasoning, ending }) => !content && !reasoning && !["stop", "length"].includes(ending);

async function follow({ reply, waiting }) {
  const conversation = await library.open(reply.conversation);
  if (!conversation) return;
  const before = elsewhere.get(conversation.id);
  before?.timers.forEach(clearTimeout);
  const timers = [
    setTimeout(() => tabs.tell("who is writing"), 1000 * ASK_AFTER_SECONDS),
    setTimeout(() => stopFollowing(reply), 1000 * GIVE_UP_AFTER_SECONDS),
  ];
  conversation.absorb([reply]);
  elsewhere.set(conversation.id, { reply: conversation.turn(reply.id), waiting, timers });
  if (before) grew.emit(conversation.turn(reply.id));
  else changed.emit(conversation);
}

async function stopFollowing(reply) {
  const conversation = await library.open(reply.conversation);
  elsewhere.get(reply.conversation)?.timers.forEach(clearTimeout);
  elsewhere.delete(reply.conversation);
  if (!conversation) return;
  if (isVoid(reply)) conversation.discard(reply);
  else conversation.absorb([reply]);
  changed.emit(conversation);
}

tabs.hear("writing", follow);
tabs.hear("written", stopFollowing);
tabs.hear("stop", (id) => here.get(id)?.stop());
tabs.hear("who is writing", () => here.forEach(share));
tabs.tell("who is writing");

library.deleted.listen(({ id }) => here.get(id)?.stop());
addEventListener("pagehide", () => here.forEach(({ reply }) => tabs.tell("written", reply)));
