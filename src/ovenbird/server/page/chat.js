// One conversation on the screen, and what sending, editing and regenerating do to it.

import * as composer from "./composer.js";
import { isTouchScreen } from "./dom.js";
import { reportFailure } from "./failure.js";
import * as models from "./models.js";
import { clearProblem, showProblem } from "./problem.js";
import { writeReply } from "./reply.js";
import * as sidebar from "./sidebar.js";
import { Transcript } from "./transcript.js";

let shown;
let transcript;

export const current = () => shown;

export function show(conversation) {
  shown = conversation;
  transcript = new Transcript(conversation, {
    answer: (question) => answer(shown, [...shown.before(question), question]),
    regenerate: (reply) => answer(shown, shown.before(reply)),
    saveEdit,
    cancelEdit: () => settle(),
    changeBranch: () => {
      clearProblem();
      draw();
    },
  });
  composer.open(conversation.isEmpty ? "new" : conversation.id);
  models.choose(conversation.summary.model);
  settle();
  transcript.scrollToEnd();
  sidebar.refresh(conversation.id);
}

export function draw() {
  transcript.draw();
  composer.setBusy(shown.writing !== null);
}

/** What follows any action of the user's. On a touch screen, focus would raise the keyboard over the reply. */
function settle() {
  clearProblem();
  draw();
  if (!isTouchScreen()) composer.focus();
}

export function send(message) {
  const history = shown.path;
  if (history.at(-1)?.refused) history.pop(); // or every later request would be refused too
  if (shown.isEmpty) {
    window.history.replaceState(null, "", `#${shown.id}`);
    composer.open(shown.id);
  }
  ask(history, message);
}

export function stop() {
  shown.writing?.abort();
  settle();
}

function ask(history, { content, images }) {
  const question = shown.add(history.at(-1), { role: "user", content, images });
  shown.keep([question]);
  sidebar.refresh();
  answer(shown, [...history, question]);
}

/** An edited question is answered anew. An edited reply starts a branch with a copy of the turns after it. */
function saveEdit(turn, content) {
  const history = shown.before(turn);
  if (turn.role === "user") return ask(history, { content, images: turn.images });
  const later = shown.path.slice(history.length + 1);
  const branch = [shown.add(history.at(-1), { ...turn, content, edited: true })];
  for (const copied of later) branch.push(shown.add(branch.at(-1), copied));
  shown.keep(branch);
  settle();
}

/** With `agreed`, the user lets the oldest turns go if the context is full. That holds for as long as some are gone. */
async function answer(conversation, history, { agreed = false } = {}) {
  if (conversation.writing) return;
  const skipped = skippedBefore(conversation, history);
  const mayDrop = agreed || skipped > 0;
  const question = history.at(-1);
  const model = conversation === shown ? models.chosen() : conversation.summary.model;
  conversation.summary.model = model;
  let frame;
  const onProgress = (reply) => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => conversation === shown && transcript.drawGrowing(reply));
  };
  const written = writeReply(conversation, history, { model, mayDrop, skipped, onProgress });
  if (conversation === shown) {
    settle();
    transcript.scrollToEnd();
  }
  const error = await written.catch((failure) => failure);
  cancelAnimationFrame(frame);

  const isFull = error?.code === "context_length_exceeded";
  const refused = isFull || [400, 413].includes(error?.status);
  if (refused !== Boolean(question.refused)) conversation.update({}, [Object.assign(question, { refused })]);
  sidebar.refresh();
  if (!model && !error) models.load(); // The list could not be had when the page opened.
  if (conversation !== shown) return;
  draw();
  if (isFull && !mayDrop && history.some((turn) => turn.role === "assistant")) {
    const run = () => answer(conversation, history, { agreed: true });
    const offer = { label: "Go on without the oldest turns", run };
    showProblem("This conversation is longer than the model can read.", offer);
  } else if (isFull) {
    showProblem("This message is longer than the model can read. Shorten it, or choose another model.");
  } else if (error) {
    reportFailure(error, () => answer(conversation, history, { agreed }));
  }
}

/** How many turns the latest reply went without. */
function skippedBefore(conversation, history) {
  const latest = conversation.path.slice(0, history.length + 1).findLast((turn) => turn.role === "assistant");
  return latest?.skipped ?? 0;
}
