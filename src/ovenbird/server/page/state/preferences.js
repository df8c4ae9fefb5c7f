// What belongs to the browser and not to a conversation: the theme, the API key, and what new conversations start with.
//
// A conversation's settings are {system, ...fields of a request}. One that is left out has the server's default.

import { Signal } from "./basics.js";

const NUMBERS = ["temperature", "top_p", "top_k", "min_p", "repeat_penalty", "seed", "max_completion_tokens"];

/** The type of each setting. */
export const SETTINGS = {
  system: "string",
  enable_thinking: "boolean",
  ...Object.fromEntries(NUMBERS.map((name) => [name, "number"])),
};

const PARSERS = { string: String, number: Number, boolean: (text) => text === "true" };
const keyOf = (name) => `ovenbird.${name}`;

export const themeChanged = new Signal();
export const keyChanged = new Signal();

/** Settings from the text that `textOf` gives for each name. */
export function parseSettings(textOf) {
  const filled = Object.keys(SETTINGS).filter((name) => textOf(name)?.trim());
  return Object.fromEntries(filled.map((name) => [name, PARSERS[SETTINGS[name]](textOf(name).trim())]));
}

export const defaultSettings = () => parseSettings((name) => localStorage.getItem(keyOf(name)));

export function setDefaultSettings(settings) {
  for (const name of Object.keys(SETTINGS)) localStorage.setItem(keyOf(name), settings[name] ?? "");
}

export const theme = () => localStorage.getItem(keyOf("theme")) ?? "system";

export function setTheme(name) {
  localStorage.setItem(keyOf("theme"), name);
  themeChanged.emit();
}

/** The key is forgotten with the tab. */
export const apiKey = () => sessionStorage.getItem(keyOf("key"))?.trim() ?? "";

export function setApiKey(key) {
  if (key === apiKey()) return;
  sessionStorage.setItem(keyOf("key"), key);
  keyChanged.emit();
}

export const lastModel = () => localStorage.getItem(keyOf("model")) ?? "";
export const setLastModel = (name) => localStorage.setItem(keyOf("model"), name);

addEventListener("storage", ({ key }) => key === keyOf("theme") && themeChanged.emit());
