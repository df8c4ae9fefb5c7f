// The list of conversations, and the dialog that renames, exports or deletes one. On a phone the list is a drawer.

import { ask, byId, fromTemplate, onAction, setChildren } from "./dom.js";
import { exportJson, exportMarkdown } from "./export.js";
import * as library from "./library.js";
import * as store from "./store.js";

const list = byId("conversations");
const search = byId("search");
const options = byId("options-dialog");
const rows = new Map(); // by id

let summaries = [];
let currentId;
let managed; // the conversation that the dialog is about
let onDeleted;

export function listen(listeners) {
  ({ onDeleted } = listeners);
}

export async function refresh(id = currentId) {
  currentId = id;
  summaries = await store.listSummaries();
  draw();
}

function draw() {
  const wanted = search.value.trim().toLowerCase();
  const shown = summaries.filter(({ title }) => title.toLowerCase().includes(wanted));
  setChildren(list, shown.map(rowOf));
  byId("no-conversations").hidden = shown.length > 0;
  byId("no-conversations").textContent = summaries.length ? "No title matches." : "Your conversations appear here.";
}

function rowOf({ id, title }) {
  if (!rows.has(id)) {
    rows.set(id, fromTemplate("conversation-row"));
    rows.get(id).querySelector("button").addEventListener("click", () => manage(id));
  }
  const row = rows.get(id);
  const link = row.querySelector("a");
  link.href = `#${id}`;
  link.textContent = title;
  link.ariaCurrent = id === currentId ? "page" : null;
  row.querySelector("button").ariaLabel = `Options for ${title}`;
  return row;
}

async function manage(id) {
  managed = await library.load(id);
  options.querySelector("input").value = managed.summary.title;
  options.showModal();
}

async function rename(title) {
  if (!title) return;
  await managed.update({ title });
  await refresh();
}

async function remove() {
  const { id, summary } = managed;
  options.close();
  byId("delete-dialog").querySelector("q").textContent = summary.title;
  if (!(await ask(byId("delete-dialog")))) return;
  await library.remove(id);
  onDeleted(id);
}

function showDrawer(isOpen) {
  document.body.classList.toggle("drawer-open", isOpen);
  byId("open-drawer").ariaExpanded = String(isOpen);
  byId("chat").inert = isOpen;
}

function closeDrawer() {
  if (!byId("chat").inert) return;
  showDrawer(false);
  byId("open-drawer").focus();
}

search.addEventListener("input", draw);
options.querySelector("input").addEventListener("input", ({ target }) => rename(target.value.trim()));
onAction(options, {
  "export-markdown": () => exportMarkdown(managed),
  "export-json": () => exportJson(managed),
  "delete": remove,
});

byId("open-drawer").addEventListener("click", () => {
  showDrawer(true);
  byId("new-chat").focus();
});
byId("scrim").addEventListener("click", closeDrawer);
byId("sidebar").addEventListener("click", ({ target }) => target.closest("a, #new-chat") && closeDrawer(), true);
byId("sidebar").addEventListener("keydown", ({ key }) => key === "Escape" && closeDrawer());
matchMedia("(width < 52rem)").addEventListener("change", () => showDrawer(false));
