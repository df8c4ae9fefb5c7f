// How one turn looks: a question, a reply, or the editor of either.

import { copy, fromTemplate, onAction, setChildren } from "./dom.js";
import * as drafts from "./drafts.js";
import { imageView } from "./images.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { length: "reached the length limit", stopped: "stopped", failed: "failed" };
const drawnText = new WeakMap(); // by view, so that Markdown is parsed only when it has changed

/** `actions` has a function for each `data-action` in the turn's template, except the copying ones. */
export function turnView(turn, actions) {
  const view = fromTemplate(`${turn.role}-turn`);
  const text = view.querySelector(".text");
  view.querySelector(".actions").prepend(fromTemplate("branches"));
  if (turn.role === "user") {
    text.textContent = turn.content;
    view.querySelector(".images").append(...(turn.images ?? []).map(imageView));
  }
  onAction(view, {
    ...actions,
    "copy": (button) => copy(button, turn.content, text),
    "copy-code": (button) => {
      const code = button.closest("figure").querySelector("code");
      copy(button, code.textContent, code);
    },
  });
  return view;
}

export function updateBranches(view, index, count) {
  const branches = view.querySelector(".branches");
  branches.hidden = count === 1;
  branches.querySelector("span").textContent = `${index + 1} / ${count}`;
  branches.firstElementChild.disabled = index === 0;
  branches.lastElementChild.disabled = index === count - 1;
}

export function updateQuestion(view, question, isUnanswered) {
  const status = question.refused ? "Not accepted. A new message takes its place." : "Not answered";
  view.querySelector(".status").textContent = isUnanswered ? status : "";
  view.querySelector("[data-action=answer]").hidden = !isUnanswered;
}

export function updateReply(view, reply, isGrowing) {
  view.classList.toggle("growing", isGrowing);
  view.querySelector(".model").textContent = reply.model ?? "";
  view.querySelector(".figures").textContent = figures(reply, isGrowing);
  updateReasoning(view.querySelector(".reasoning"), reply, isGrowing && !reply.content);
  if (drawnText.get(view) === reply.content) return;
  drawnText.set(view, reply.content);
  // Blocks that are unchanged stay, so that text can be selected while the reply grows.
  const text = view.querySelector(".text");
  const old = [...text.children];
  setChildren(text, renderMarkdown(reply.content).map((block, i) => (old[i]?.isEqualNode(block) ? old[i] : block)));
}

/** The panel opens while the model thinks and closes when the answer starts. In between, it is the reader's. */
function updateReasoning(panel, reply, isWaiting) {
  const isThinking = isWaiting && reply.reasoning !== "";
  const text = panel.querySelector("div");
  panel.hidden = !reply.reasoning.trim();
  if (text.textContent !== reply.reasoning.trim()) text.textContent = reply.reasoning.trim();
  if (isThinking === panel.classList.contains("thinking")) return;
  panel.classList.toggle("thinking", isThinking);
  panel.querySelector("summary span").textContent = isThinking ? "Thinking…" : "Reasoning";
  panel.open = isThinking;
}

export function editorView(turn, { onSave, onCancel }) {
  const form = fromTemplate("editor");
  const input = form.querySelector("textarea");
  input.value = drafts.load(turn.id);
  input.required = !turn.images?.length;
  input.addEventListener("input", () => drafts.save(turn.id, input.value));
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.querySelector(".primary").click();
  });
  onAction(form, { cancel: onCancel });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (input.value.trim() || !input.required) onSave(input.value);
  });
  return form;
}

function figures({ tokens, seconds, ending, edited }, isGrowing) {
  if (edited) return "edited";
  const state = ending || isGrowing ? ENDINGS[ending] : "unfinished";
  const count = tokens > 0 && `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  // The clock starts at the first token, so that token is not part of the rate.
  const rate = tokens > 1 && seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`;
  return [state, count, rate].filter(Boolean).join(" · ");
}
