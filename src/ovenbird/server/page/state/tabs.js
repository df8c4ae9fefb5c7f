// Messages between this page's tabs. A tab never hears its own.

import { pause } from "./basics.js";

const ANSWER_TENTHS = 6; // of a second
const channel = new BroadcastChannel("ovenbird.tabs");

export const tell = (kind, detail) => channel.postMessage({ kind, detail });

/** Returns a function that stops the listening. */
export function hear(kind, listener) {
  const onMessage = ({ data }) => data.kind === kind && listener(data.detail);
  channel.addEventListener("message", onMessage);
  return () => channel.removeEventListener("message", onMessage);
}

/** Resolves to the answers of the tabs that are open and awake. */
export async function ask(question) {
  const answers = [];
  const stop = hear(`answer to ${question}`, (given) => answers.push(given));
  tell(question);
  for (let tenth = 0; tenth < ANSWER_TENTHS; tenth++) await pause(100); // In steps, so a stall does not use it up.
  stop();
  return answers;
}

export const answer = (question, compute) => hear(question, () => tell(`answer to ${question}`, compute()));
