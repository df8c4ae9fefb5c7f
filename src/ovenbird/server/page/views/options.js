// The dialog that renames, exports or deletes one conversation.

import { remove } from "../state/actions.js";
import { asJson, asMarkdown } from "../state/export.js";
import * as library from "../state/library.js";
import { ask, byId, download, onAction } from "./dom.js";

const dialog = byId("options-dialog");
const input = dialog.querySelector("input");

let conversation;

export async function openOptions(id) {
  conversation = await library.open(id);
  if (!conversation) return;
  input.value = conversation.summary.title;
  if ((await ask(dialog)) && input.value.trim()) conversation.update({ title: input.value.trim() });
}

async function confirmDeletion() {
  dialog.close();
  byId("delete-dialog").querySelector("q").textContent = conversation.summary.title;
  if (await ask(byId("delete-dialog"))) await remove(conversation);
}

onAction(dialog, {
  "export-markdown": () => download(asMarkdown(conversation)),
  "export-json": () => download(asJson(conversation)),
  delete: confirmDeletion,
});
