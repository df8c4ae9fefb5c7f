// How a turn looks. A turn is {role, content}; a reply adds {reasoning, tokens, seconds, ending}.

import { renderMarkdown } from "./markdown.js";

const ENDINGS = { length: "reached the length limit", stopped: "stopped", failed: "failed" };

const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

export function turnView(turn) {
  const view = fromTemplate(`${turn.role}-turn`);
  if (turn.role === "user") view.querySelector(".text").textContent = turn.content;
  else updateReply(view, turn);
  return view;
}

export function updateReply(view, reply) {
  view.querySelector(".reasoning").hidden = !reply.reasoning;
  view.querySelector(".reasoning div").textContent = reply.reasoning;
  view.querySelector(".figures").textContent = figures(reply);
  updateChildren(view.querySelector(".text"), renderMarkdown(reply.content));
}

export function editorView(turn, { onSave, onCancel }) {
  const form = fromTemplate("editor");
  const input = form.querySelector("textarea");
  input.value = turn.content;
  form.addEventListener("reset", onCancel);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    onSave(input.value);
  });
  return form;
}

/** Leaves unchanged blocks in place, so that text can be selected while the reply grows. */
function updateChildren(parent, nodes) {
  const old = [...parent.children];
  let same = 0;
  while (same < old.length && old[same].isEqualNode(nodes[same] ?? null)) same++;
  for (const node of old.slice(same)) node.remove();
  for (const node of nodes.slice(same)) parent.append(node);
}

function figures({ tokens, seconds, ending }) {
  // The clock starts at the first token, so that token is not part of the rate.
  const rate = seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`;
  const count = tokens > 0 && `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  return [ENDINGS[ending], count, rate].filter(Boolean).join(" · ");
}
