// The settings dialog. Its form is the only copy of the values; storage just refills it after a reload.

const dialog = document.getElementById("settings-dialog");
const form = document.getElementById("settings");
const fields = [...form.querySelectorAll("input, select, textarea")];

// The API key is forgotten with the tab.
const storageOf = (field) => (field.name === "key" ? sessionStorage : localStorage);

function apply() {
  for (const field of fields) storageOf(field).setItem(`ovenbird.${field.name}`, field.value);
  document.documentElement.dataset.theme = form.elements.theme.value;
}

for (const field of fields) field.value = storageOf(field).getItem(`ovenbird.${field.name}`) ?? field.value;
apply();
form.addEventListener("input", apply);
form.addEventListener("reset", () => setTimeout(apply)); // The event comes before the fields are cleared.
document.getElementById("open-settings").addEventListener("click", () => dialog.showModal());

export const apiKey = () => form.elements.key.value.trim();
export const systemPrompt = () => form.elements.system.value.trim();
export const onClose = (listener) => dialog.addEventListener("close", listener);

/** The sampling fields that are filled in, under their names in a request. */
export function sampling() {
  const filled = [...form.elements.sampling.elements].filter((field) => field.value !== "");
  return Object.fromEntries(filled.map((field) => [field.name, field.valueAsNumber]));
}

export function askForKey() {
  dialog.showModal();
  form.elements.key.focus();
}
