// The model switcher. A conversation goes on with the model that it last used, and a new one with the last choice.

import { listChatModels } from "./api.js";
import { byId } from "./dom.js";
import { apiKey } from "./settings.js";

const LAST_CHOICE = "ovenbird.model";
const select = byId("model");

select.addEventListener("change", () => localStorage.setItem(LAST_CHOICE, select.value));

export const chosen = () => select.value;
export const onChange = (listener) => select.addEventListener("change", () => listener(select.value));

export function choose(wanted) {
  const names = [...select.options].map((option) => option.value);
  const choices = [wanted, localStorage.getItem(LAST_CHOICE), names[0]];
  select.value = choices.find((name) => names.includes(name));
}

export async function load(wanted) {
  const models = await listChatModels(apiKey());
  select.replaceChildren(...models.map(({ id }) => new Option(id, id)));
  select.hidden = !models.length;
  choose(wanted);
}
