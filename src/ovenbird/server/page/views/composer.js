// The message box, with its attachments and the gauge of the context. It shows a draft, and keeps nothing itself.

import { historyOf, placeOf } from "../state/actions.js";
import * as drafts from "../state/drafts.js";
import * as models from "../state/models.js";
import { measure } from "../state/sizes.js";
import * as writers from "../state/writers.js";
import { attachmentView, unreadView, updateSize } from "./attachments.js";
import { byId, fill, isTouchScreen, setChildren, setText } from "./dom.js";
import { clearNotice } from "./notice.js";

const form = byId("composer");
const box = byId("draft");
const picker = byId("picker");
const gauge = byId("gauge");

let conversation;
let views = new Map(); // by attachment

const draft = () => drafts.at(placeOf(conversation));

export const focus = () => box.focus({ preventScroll: true });

/** `send` and `stop` get nothing. */
export function listen({ send, stop }) {
  // The two buttons take each other's place, so the second half of a double click would land on the other.
  byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  byId("stop").addEventListener("click", (event) => event.detail > 1 || stop());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
}

export function draw(shown) {
  conversation = shown;
  const { text, attachments, unread, isWaiting } = draft();
  const model = models.find(models.nameFor(conversation));
  const isBusy = Boolean(writers.of(conversation.id));
  form.querySelector("fieldset").disabled = false;
  fill(box, text);
  box.readOnly = isWaiting;
  byId("send").disabled = isWaiting;
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;

  views = new Map(attachments.map((one) => [one, views.get(one) ?? attachmentView(one, () => remove(one))]));
  for (const [attachment, view] of views) {
    if (model) measure(attachment, model);
    updateSize(view, attachment, model?.context_length ?? Infinity);
  }
  setChildren(byId("attachments"), [...views.values(), ...unread.map(unreadView)]);
  drawGauge(model?.context_length, attachments);
}

/** What the latest reply took, with what is attached now. */
function drawGauge(context, attachments) {
  const latest = historyOf(conversation).findLast(({ promptTokens }) => promptTokens);
  const sizes = [latest?.promptTokens, latest?.tokens, ...attachments.map(({ tokens }) => tokens)];
  const used = sizes.reduce((sum, size) => sum + (size ?? 0), 0);
  gauge.hidden = !context || !used;
  if (gauge.hidden) return;
  gauge.querySelector("progress").value = used / context;
  gauge.classList.toggle("nearly-full", used > 0.85 * context);
  setText(gauge.querySelector("span"), `${used.toLocaleString("en")} of ${context.toLocaleString("en")} tokens`);
}

function remove(attachment) {
  draft().setAttachments(draft().attachments.filter((other) => other !== attachment));
  focus();
}

function attach(files) {
  clearNotice();
  for (const file of files) draft().attach(file);
  focus();
}

box.addEventListener("input", () => {
  fill(box, box.value);
  draft().setText(box.value);
});
box.addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter stays a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchScreen()) return;
  event.preventDefault();
  form.requestSubmit();
});

byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach(picker.files);
  picker.value = "";
});

box.addEventListener("paste", (event) => {
  // Office programs copy a picture of the selection along with its text, and the text is what the user means.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach(files);
});

addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  form.classList.add("drop-target");
});
addEventListener("dragleave", () => form.classList.remove("drop-target"));
addEventListener("drop", (event) => {
  form.classList.remove("drop-target");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
