// The list of conversations, and its search. On a phone it is a drawer.

import * as library from "../state/library.js";
import * as search from "../state/search.js";
import * as writers from "../state/writers.js";
import { byId, element, fromTemplate, setChildren, setText } from "./dom.js";
import { openOptions } from "./options.js";

const PAGE = 60; // rows that are added when the list's end comes into view
const DAY = 86_400_000;
const MONTH = new Intl.DateTimeFormat("en", { month: "long", year: "numeric" });
const list = byId("conversations");
const box = byId("search");
const end = byId("list-end");

let rows = new Map(); // by id, or by a heading's text
let limit = PAGE;

export function draw() {
  const query = box.value.trim();
  if (query) search.catchUp();
  const found = query ? search.find(query, limit + 1) : library.list().map((summary) => ({ summary }));
  const before = rows;
  rows = new Map();
  for (const entry of found.slice(0, limit)) {
    const { id, updated } = entry.summary;
    const period = query ? undefined : periodOf(updated);
    if (period) rows.set(period, rows.get(period) ?? before.get(period) ?? element("li", { className: "period" }, period));
    rows.set(id, updateRow(before.get(id) ?? newRow(id), entry));
  }
  setChildren(list, [...rows.values()]);
  setText(end, found.length > limit ? "…" : endText(query, found.length));
}

function endText(query, count) {
  if (query && !search.isComplete()) return "Searching…";
  if (count) return "";
  return query ? "No conversation has that." : "Your conversations appear here.";
}

function periodOf(time) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY);
  if (days <= 1) return days === 1 ? "Yesterday" : "Today";
  return days <= 7 ? "This past week" : MONTH.format(time);
}

function newRow(id) {
  const row = fromTemplate("conversation-row");
  row.querySelector("button").addEventListener("click", () => openOptions(id));
  return row;
}

function updateRow(row, entry) {
  const { id, title } = entry.summary;
  const link = row.querySelector("a");
  const turn = entry.passage?.turn;
  link.href = turn ? `#${id}/${turn}` : `#${id}`;
  link.ariaCurrent = location.hash.slice(1).split("/")[0] === id ? "page" : null;
  setText(link.querySelector("span"), title);
  const [before, match, after] = entry.passage ? search.excerptOf(entry) : [];
  link.querySelector("small").replaceChildren(...(match ? [before, element("mark", {}, match), after] : []));
  row.classList.toggle("writing", Boolean(writers.of(id)));
  row.querySelector("button").ariaLabel = `Options for ${title}`;
  return row;
}

function showDrawer(isOpen) {
  document.body.classList.toggle("drawer-open", isOpen);
  byId("open-drawer").ariaExpanded = String(isOpen);
  byId("chat").inert = isOpen;
}

export function closeDrawer() {
  if (!byId("chat").inert) return;
  showDrawer(false);
  byId("open-drawer").focus();
}

for (const signal of [library.listChanged, search.changed, writers.changed]) signal.listen(draw);
box.addEventListener("focus", search.catchUp);
box.addEventListener("input", () => {
  limit = PAGE;
  list.parentElement.scrollTop = 0;
  draw();
});
new IntersectionObserver((entries) => {
  if (!entries.at(-1).isIntersecting || rows.size < limit) return;
  limit += PAGE;
  draw();
}).observe(end);

byId("open-drawer").addEventListener("click", () => {
  showDrawer(true);
  byId("new-chat").focus();
});
byId("scrim").addEventListener("click", closeDrawer);
byId("sidebar").addEventListener("click", ({ target }) => target.closest("a, #new-chat") && closeDrawer(), true);
byId("sidebar").addEventListener("keydown", ({ key }) => key === "Escape" && closeDrawer());
matchMedia("(width < 52rem)").addEventListener("change", () => showDrawer(false));
