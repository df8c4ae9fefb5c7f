// The server's chat models, each {id, capabilities, context_length, loaded}, and which of them a conversation uses.

import { listChatModels, mayPull } from "./api.js";
import { oneAtATime, Signal } from "./basics.js";
import * as preferences from "./preferences.js";

const EAGER_SECONDS = 3; // between looks at a server that is away, or has no model
const IDLE_SECONDS = 30;

export const changed = new Signal();

let state = { models: undefined, canPull: false, error: undefined };
let lastChoice = preferences.lastModel(); // Not read again, or another tab's choice would change this one's.
let timer;

/** Undefined until the server has answered. */
export const list = () => state.models;
export const canPull = () => state.canPull;
/** Why the latest look at the server failed. */
export const error = () => state.error;
export const find = (name) => state.models?.find(({ id }) => id === name);

/** A conversation keeps its model even if that has gone, since no other may answer in its place unasked. */
export function nameFor({ summary, isStored }) {
  const wanted = [summary.model, lastChoice].filter(Boolean);
  if (!state.models || (isStored && summary.model)) return wanted[0] ?? "";
  return wanted.find(find) ?? state.models[0]?.id ?? "";
}

export function choose(conversation, name) {
  lastChoice = name;
  preferences.setLastModel(name);
  conversation.update({ model: name });
}

export const refresh = oneAtATime(async () => {
  const before = state;
  try {
    const [models, isManaged] = await Promise.all([listChatModels(), mayPull().catch(() => false)]);
    state = { models, canPull: isManaged };
  } catch (failure) {
    state = { ...state, error: failure };
  }
  clearTimeout(timer);
  const isWaiting = state.error ? state.error.code === "unreachable" : !state.models.length;
  timer = setTimeout(refreshIfVisible, 1000 * (isWaiting ? EAGER_SECONDS : IDLE_SECONDS));
  if (JSON.stringify(state) !== JSON.stringify(before)) changed.emit();
});

const refreshIfVisible = () => document.hidden || refresh();

addEventListener("focus", refresh);
document.addEventListener("visibilitychange", refreshIfVisible);
preferences.keyChanged.listen(refresh);
