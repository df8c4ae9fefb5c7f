// The conversations that this tab has opened. There is one object for each, so a reply goes on while another is shown.

import { Conversation } from "./conversation.js";
import * as drafts from "./drafts.js";
import * as store from "./store.js";

const TURNS_OF_FIRST_RELEASE = "ovenbird.turns";
const opened = new Map();

/** Without an id, a new conversation. */
export function open(id) {
  const conversation = opened.get(id) ?? new Conversation(id);
  opened.set(conversation.id, conversation);
  return conversation;
}

export async function load(id) {
  const conversation = open(id);
  await conversation.load();
  return conversation;
}

export async function remove(id) {
  const { turns } = await load(id);
  forget(id);
  for (const name of [id, ...turns.map((turn) => turn.id)]) drafts.remove(name);
  await store.remove(id);
}

export function forget(id) {
  opened.get(id)?.writing?.abort("deleted");
  opened.delete(id);
}

/** The first release kept one conversation for each tab. Resolves to its new id, if this tab has one. */
export async function adoptOldConversation() {
  const turns = JSON.parse(sessionStorage.getItem(TURNS_OF_FIRST_RELEASE)) ?? [];
  if (!turns.length) return undefined;
  const conversation = open();
  let parent;
  for (const turn of turns) parent = conversation.add(parent, turn);
  await conversation.keep(conversation.turns);
  sessionStorage.removeItem(TURNS_OF_FIRST_RELEASE);
  return conversation.id;
}
