// The conversations that this tab has opened. There is one object for each, so a reply goes on while another is shown.

import { Conversation } from "./conversation.js";
import * as drafts from "./drafts.js";
import * as store from "./store.js";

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
