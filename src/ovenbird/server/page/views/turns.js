// How one turn looks: a question, a reply, or the editor of either.

import { drawMarkdown } from "../markdown/render.js";
import { counted } from "../state/basics.js";
import { attachmentView, updateSize } from "./attachments.js";
import { copy, fill, fromTemplate, onAction, setText } from "./dom.js";
import { shortName } from "./switcher.js";

const ENDINGS = { length: "reached the length limit", stopped: "stopped", failed: "failed" };
const PATIENT_SECONDS = 2; // before a wait shows its time

/** `actions` has a function for each `data-action` in the turn's template, except the copying ones. */
export function turnView(turn, actions) {
  const view = fromTemplate(`${turn.role}-turn`);
  const text = view.querySelector(".text");
  view.querySelector(".actions").prepend(fromTemplate("branches"));
  if (turn.role === "user") {
    text.textContent = turn.content;
    view.querySelector(".attachments").append(...(turn.attachments ?? []).map((one) => attachmentView(one)));
  }
  onAction(view, { ...actions, copy: (button) => copy(button, turn.content, text) });
  return view;
}

export function updateBranches(view, index, count) {
  const branches = view.querySelector(".branches");
  branches.hidden = count === 1;
  setText(branches.querySelector("span"), `${index + 1} / ${count}`);
  branches.firstElementChild.disabled = index === 0;
  branches.lastElementChild.disabled = index === count - 1;
}

export function updateQuestion(view, { attachments = [], failure }, isLast) {
  const isUnanswered = isLast && !failure; // A failure speaks for itself.
  setText(view.querySelector(".status"), isUnanswered ? "Not answered" : "");
  view.querySelector("[data-action=answer]").hidden = !isUnanswered;
  view.querySelectorAll(".attachment").forEach((chip, index) => updateSize(chip, attachments[index]));
}

/** `writer` is there while the reply is being written. */
export function updateReply(view, reply, writer) {
  const { content, reasoning = "" } = reply;
  view.classList.toggle("growing", Boolean(writer));
  setText(view.querySelector(".model"), shortName(reply.model ?? ""));
  setText(view.querySelector(".figures"), figures(reply, Boolean(writer)));
  updateWaiting(view.querySelector(".waiting"), writer?.waiting);
  updateReasoning(view.querySelector(".reasoning"), reasoning.trim(), Boolean(writer) && !content);
  drawMarkdown(view.querySelector(".text"), content);
}

function updateWaiting(view, waiting) {
  view.hidden = !waiting;
  if (!waiting) return;
  const bar = view.querySelector("progress");
  const seconds = Math.floor((Date.now() - waiting.since) / 1000);
  const share = waiting.progress > 0 && `${Math.floor(100 * waiting.progress)}%`;
  const time = seconds >= PATIENT_SECONDS && `${seconds} s`;
  setText(view.querySelector("span"), `${waiting.text}… ${[share, time].filter(Boolean).join(" · ")}`);
  if (waiting.progress > 0) bar.value = waiting.progress;
  else bar.removeAttribute("value");
}

/** The panel opens while the model thinks and closes when the answer starts. In between, it is the reader's. */
function updateReasoning(panel, reasoning, hasNoAnswerYet) {
  const isThinking = hasNoAnswerYet && reasoning !== "";
  panel.hidden = !reasoning;
  setText(panel.querySelector("div"), reasoning);
  if (isThinking === panel.classList.contains("thinking")) return;
  panel.classList.toggle("thinking", isThinking);
  panel.querySelector("summary span").textContent = isThinking ? "Thinking…" : "Reasoning";
  panel.open = isThinking;
}

function figures({ tokens, seconds, ending, edited, missing }, isGrowing) {
  if (edited) return "edited";
  const state = ending || isGrowing ? ENDINGS[ending] : "unfinished";
  const without = missing > 0 && `without ${counted(missing, "attachment")}`;
  // The server's clock starts at the first token, so that token is not part of the rate.
  const rate = tokens > 1 && seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`;
  return [state, without, tokens > 0 && counted(tokens, "token"), rate].filter(Boolean).join(" · ");
}

/** `onSave` gets {content, attachments}. */
export function editorView(turn, draft, { onSave, onCancel }) {
  const form = fromTemplate("editor");
  const box = form.querySelector("textarea");
  const kept = new Set(turn.attachments);
  for (const attachment of kept) {
    const view = attachmentView(attachment, () => {
      kept.delete(attachment);
      view.remove();
    });
    form.querySelector(".attachments").append(view);
  }
  fill(box, draft.text);
  box.addEventListener("input", () => {
    fill(box, box.value);
    draft.setText(box.value);
  });
  box.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.querySelector(".primary").click();
  });
  onAction(form, { cancel: onCancel });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (box.value.trim() || kept.size) onSave({ content: box.value, attachments: [...kept] });
  });
  return form;
}
