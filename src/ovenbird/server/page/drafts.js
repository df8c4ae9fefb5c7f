// Text that is typed but not sent: a message, or an edit. Web Storage writes at once, so even the last key before
// a reload is kept. The tab's own copy wins over the shared one, which is there for after the tab has closed.

import { showProblem } from "./problem.js";

const keyOf = (name) => `ovenbird.draft.${name}`;

/** The text, or null if there is none. */
export const load = (name) => sessionStorage.getItem(keyOf(name)) ?? localStorage.getItem(keyOf(name));

export function save(name, text) {
  try {
    sessionStorage.setItem(keyOf(name), text);
    localStorage.setItem(keyOf(name), text);
  } catch {
    showProblem("This text is too long for the browser to keep, so a reload would lose it.");
  }
}

export function remove(name) {
  sessionStorage.removeItem(keyOf(name));
  localStorage.removeItem(keyOf(name));
}
