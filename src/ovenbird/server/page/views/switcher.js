// The model's name in the header, and the dialog that lists what each model can do.

import * as models from "../state/models.js";
import { byId, element, fromTemplate } from "./dom.js";

const ABILITIES = { vision: "Sees pictures", audio: "Hears", thinking: "Reasons" };
const button = byId("model");
const dialog = byId("models-dialog");

let conversation; // the one that the dialog chooses for

/** Without its publisher, unless another model needs that to be told from it. */
export function shortName(name) {
  const last = (id) => id.split("/").at(-1);
  const isAmbiguous = models.list()?.some(({ id }) => id !== name && last(id) === last(name));
  return isAmbiguous ? name : last(name);
}

export function badgesOf({ capabilities, context_length: context }) {
  const badge = (text, className) => element("span", { className }, text);
  const able = Object.keys(ABILITIES).filter((name) => capabilities.includes(name));
  return [
    ...able.map((name) => badge(ABILITIES[name], "badge able")),
    ...(able.includes("vision") || able.includes("audio") ? [] : [badge("Text only", "badge")]),
    ...(context ? [badge(`Context of ${context.toLocaleString("en")}`, "badge")] : []),
  ];
}

export function drawSwitcher(shown) {
  const name = models.nameFor(shown);
  button.hidden = !name;
  button.title = name;
  button.firstElementChild.textContent = shortName(name);
  button.onclick = () => openSwitcher(shown);
}

export function openSwitcher(shown) {
  conversation = shown;
  drawList();
  dialog.showModal();
  dialog.querySelector("[aria-pressed=true]")?.focus();
  models.refresh();
}

export const closeSwitcher = () => dialog.close();

function drawList() {
  byId("models").replaceChildren(...(models.list() ?? []).map(rowOf));
  dialog.querySelector("details").open ||= !models.list()?.length;
}

function rowOf(model) {
  const row = fromTemplate("model-row");
  const publisher = model.id.slice(0, -shortName(model.id).length).replace(/\/$/, "");
  row.querySelector("strong").textContent = shortName(model.id);
  row.querySelector("small").textContent = [publisher, model.loaded && "loaded"].filter(Boolean).join(" · ");
  row.querySelector(".badges").append(...badgesOf(model));
  row.ariaPressed = String(model.id === models.nameFor(conversation));
  row.addEventListener("click", () => {
    models.choose(conversation, model.id);
    dialog.close();
  });
  return row;
}

models.changed.listen(() => dialog.open && drawList());
