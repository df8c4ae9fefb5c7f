// The settings dialog, and the prompt for an API key. The form holds the values, and storage refills it.

import { ask, byId } from "./dom.js";

const form = byId("settings");
const fields = [...form.querySelectorAll("input, select, textarea")];
const samplingFields = [...form.elements.sampling.querySelectorAll("input")];

// The API key is forgotten with the tab.
const storageOf = (field) => (field.name === "key" ? sessionStorage : localStorage);
const keyOf = (field) => `ovenbird.${field.name}`;

function applyTheme() {
  document.documentElement.dataset.theme = form.elements.theme.value;
}

/** Only the field that changed is written, so that one tab never undoes another's changes. */
function save(field) {
  storageOf(field).setItem(keyOf(field), field.value);
  applyTheme();
}

function load(field) {
  field.value = storageOf(field).getItem(keyOf(field)) ?? field.value;
  applyTheme();
}

fields.forEach(load);
form.addEventListener("input", ({ target }) => save(target));
addEventListener("storage", ({ key }) => fields.filter((field) => keyOf(field) === key).forEach(load));
byId("open-settings").addEventListener("click", () => byId("settings-dialog").showModal());
byId("reset-sampling").addEventListener("click", () => {
  for (const field of samplingFields) {
    field.value = "";
    save(field);
  }
});

export const apiKey = () => form.elements.key.value.trim();
export const systemPrompt = () => form.elements.system.value.trim();
export const onKeyChange = (listener) => form.elements.key.addEventListener("change", listener);

/** The sampling fields that are filled in, under their names in a request. */
export function sampling() {
  const filled = samplingFields.filter((field) => field.value !== "");
  return Object.fromEntries(filled.map((field) => [field.name, field.valueAsNumber]));
}

/** Resolves to whether the user gave a key. */
export async function askForKey() {
  const dialog = byId("key-dialog");
  if (dialog.open) return false;
  const input = dialog.querySelector("input");
  dialog.querySelector("p").textContent = apiKey() ? "That key was not accepted." : "This server needs a key.";
  input.value = apiKey();
  const answered = ask(dialog);
  input.select();
  if (!(await answered)) return false;
  form.elements.key.value = input.value;
  save(form.elements.key);
  return true;
}
