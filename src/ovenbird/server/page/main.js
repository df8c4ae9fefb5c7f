// The conversation, and what each control does to it.

import { listChatModels, streamChat } from "./api.js";
import * as settings from "./settings.js";
import { editorView, turnView, updateReply } from "./turns.js";

const STORAGE_KEY = "ovenbird.turns";
const byId = (id) => document.getElementById(id);
const [log, scroller, draft, model, problem] = ["turns", "scroller", "draft", "model", "problem"].map(byId);

let turns = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? [];
let writing = null; // The AbortController of the reply that is being written.

function render() {
  log.replaceChildren(...turns.map(turnView));
  log.ariaBusy = String(writing !== null);
  byId("send").hidden = writing !== null;
  byId("stop").hidden = writing === null;
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(turns));
  } catch {
    problem.textContent = "This conversation is too long for the browser to keep, so a reload would lose it.";
  }
}

/** Makes a change, and follows it down unless the reader has scrolled up. */
function following(change) {
  const atBottom = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atBottom) scroller.scrollTop = scroller.scrollHeight;
}

function report(error) {
  problem.textContent = error instanceof TypeError ? "The server cannot be reached." : error.message;
  if (error.status === 401) settings.askForKey();
}

/** Makes `history` the conversation, and has the model answer it. */
async function answer(history) {
  const system = settings.systemPrompt() ? [{ role: "system", content: settings.systemPrompt() }] : [];
  const messages = [...system, ...history].map(({ role, content }) => ({ role, content }));
  const reply = { role: "assistant", content: "", reasoning: "", tokens: 0, seconds: 0 };
  turns = [...history, reply];
  writing = new AbortController();
  problem.textContent = "";
  render();
  scroller.scrollTop = scroller.scrollHeight;
  try {
    const request = { model: model.value, messages, ...settings.sampling() };
    await write(reply, log.lastElementChild, streamChat(request, settings.apiKey(), writing.signal));
  } catch (error) {
    reply.ending = writing.signal.aborted ? "stopped" : "failed";
    if (reply.ending === "failed") report(error);
  }
  writing = null;
  following(render);
}

async function write(reply, view, chunks) {
  let start, frame;
  for await (const { choices: [choice], usage } of chunks) {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (content || reasoning) {
      start ??= performance.now();
      reply.content += content ?? "";
      reply.reasoning += reasoning ?? "";
      reply.tokens += 1; // Close enough until the true count comes, at the end.
      reply.seconds = (performance.now() - start) / 1000;
    }
    reply.ending ??= choice?.finish_reason;
    reply.tokens = usage?.completion_tokens ?? reply.tokens;
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => following(() => updateReply(view, reply)));
  }
}

/** An edited question is answered anew, in place of what followed it. An edited reply is just kept. */
function edit(index) {
  const turn = turns[index];
  const onSave = (content) => {
    turn.content = content;
    if (turn.role === "user") answer(turns.slice(0, index + 1));
    else render();
  };
  const editor = editorView(turn, { onSave, onCancel: render });
  log.children[index].replaceWith(editor);
  editor.querySelector("textarea").focus();
}

async function copy(button, source) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(source.text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  } else {
    getSelection().selectAllChildren(source.view); // Plain HTTP from another machine has no clipboard.
  }
}

async function loadModels() {
  if (model.length) return;
  try {
    const names = await listChatModels(settings.apiKey());
    model.replaceChildren(...names.map((name) => new Option(name, name)));
    problem.textContent = names.length ? "" : "This server has no chat model.";
  } catch (error) {
    report(error);
  }
}

log.addEventListener("click", ({ target }) => {
  const view = target.closest(".turn");
  const index = [...log.children].indexOf(view);
  const code = target.closest("figure")?.querySelector("code");
  const actions = {
    "copy": () => copy(target, { text: turns[index].content, view: view.querySelector(".text") }),
    "copy-code": () => copy(target, { text: code.textContent, view: code }),
    "edit": () => edit(index),
    "regenerate": () => answer(turns.slice(0, index)),
  };
  actions[target.dataset.action]?.();
});

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (writing || !draft.value.trim()) return;
  answer([...turns, { role: "user", content: draft.value }]);
  draft.value = "";
});

draft.addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter stays a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  draft.form.requestSubmit();
});

byId("stop").addEventListener("click", () => writing?.abort());

byId("new-chat").addEventListener("click", () => {
  writing?.abort();
  turns = [];
  problem.textContent = "";
  render();
  draft.focus();
});

settings.onClose(loadModels);
following(render);
loadModels();
