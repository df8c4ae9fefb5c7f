// The settings dialog, and the prompt for an API key. Nothing changes until Save.

import * as models from "../state/models.js";
import * as preferences from "../state/preferences.js";
import { ask, byId } from "./dom.js";

const dialog = byId("settings-dialog");
const fields = byId("settings").elements;

/** Resolves to whether the settings were saved. */
export async function openSettings(conversation) {
  for (const name of Object.keys(preferences.SETTINGS)) fields[name].value = conversation.settings[name] ?? "";
  fields.isDefault.checked = false;
  fields.theme.value = preferences.theme();
  fields.key.value = preferences.apiKey();
  const isSaved = await ask(dialog);
  if (isSaved) {
    const settings = preferences.parseSettings((name) => fields[name].value);
    conversation.update({ settings });
    if (fields.isDefault.checked) preferences.setDefaultSettings(settings);
    preferences.setTheme(fields.theme.value);
    preferences.setApiKey(fields.key.value.trim());
  }
  applyTheme();
  return isSaved;
}

/** Asks until the server accepts a key. Resolves to false if the user gives up. */
export async function askForKey() {
  while (await askOnceForKey()) {
    await models.refresh();
    if (models.error()?.status !== 401) return true;
  }
  return false;
}

async function askOnceForKey() {
  const prompt = byId("key-dialog");
  if (prompt.open) return false;
  const input = prompt.querySelector("input");
  input.value = preferences.apiKey();
  prompt.querySelector("p").textContent = input.value ? "That key was not accepted." : "This server needs a key.";
  const answered = ask(prompt);
  input.select();
  if (!(await answered)) return false;
  preferences.setApiKey(input.value.trim());
  return true;
}

function applyTheme(name = preferences.theme()) {
  document.documentElement.dataset.theme = name;
}

fields.theme.addEventListener("change", () => applyTheme(fields.theme.value)); // a preview
byId("reset-sampling").addEventListener("click", () => {
  for (const field of fields.sampling.elements) field.value = "";
});
preferences.themeChanged.listen(applyTheme);
applyTheme();
