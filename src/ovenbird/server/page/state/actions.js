// What sending, editing and regenerating do to a conversation. Each names its conversation, whichever is on the screen.

import * as drafts from "./drafts.js";
import { unreadable } from "./failures.js";
import * as library from "./library.js";
import * as models from "./models.js";
import { attachmentsIn } from "./prompt.js";
import { writeReply } from "./replies.js";
import { measure } from "./sizes.js";
import * as store from "./store.js";
import * as writers from "./writers.js";

export const placeOf = (conversation) => (conversation.isStored ? conversation.id : drafts.NEW_CHAT);
export const placesIn = (conversation) => [conversation.id, ...conversation.turns.map(({ id }) => id)];

/** The turns that a new message follows. It takes the place of one that this model refused, or it would be refused too. */
export function historyOf(conversation) {
  const { path } = conversation;
  const { role, failure } = path.at(-1) ?? {};
  const model = models.nameFor(conversation);
  const isRefused = role === "user" && failure?.kind === "refused" && (failure.model ?? model) === model;
  return isRefused ? path.slice(0, -1) : path;
}

/** Sends the conversation's draft, as soon as its files have been read. */
export async function send(conversation) {
  const draft = drafts.at(placeOf(conversation));
  const [file] = [...draft.attachments, ...draft.unread];
  if ((!draft.text.trim() && !file) || draft.isWaiting || writers.of(conversation.id)) return;
  if (!conversation.isStored) {
    library.begin(draft.text.trim() || file.name, models.nameFor(conversation));
    draft.moveTo(conversation.id);
    conversation.update({});
  }
  if (!(await draft.waitForFiles()) || writers.of(conversation.id) || !conversation.isStored) return;
  draft.discard();
  await ask(conversation, historyOf(conversation), { content: draft.text, attachments: draft.attachments });
}

async function ask(conversation, history, message) {
  const question = conversation.add(history.at(-1), { role: "user", ...message });
  conversation.keep([question]);
  await answer(conversation, question);
}

/** Has a reply written, beside any that `question` has. Resolves to the failure, if there was one. */
export async function answer(conversation, question) {
  if (writers.of(conversation.id)) return;
  const failure = await writeReply(conversation, [...conversation.before(question), question]);
  measureAttachments(conversation, question);
  return failure;
}

/** A message may have gone before its attachments were counted. */
async function measureAttachments(conversation, question) {
  const model = models.find(models.nameFor(conversation));
  const uncounted = attachmentsIn([question]).filter(({ tokens }) => tokens === undefined);
  if (!model || !uncounted.length) return;
  await Promise.all(uncounted.map((attachment) => measure(attachment, model)));
  conversation.update({}, [question]);
}

/** An edited question is answered anew. An edited reply starts a branch with a copy of the turns after it. */
export function saveEdit(conversation, turn, { content, attachments }) {
  const history = conversation.before(turn);
  if (turn.role === "user") return ask(conversation, history, { content, attachments });
  const later = conversation.path.slice(history.length + 1);
  const edited = { ...turn, content, edited: true, ending: "stop", failure: undefined };
  const branch = [conversation.add(history.at(-1), edited)];
  for (const copied of later) branch.push(conversation.add(branch.at(-1), copied));
  conversation.keep(branch);
}

/** Lets the conversation go on without those of the attachments that its model cannot take in. */
export function waive(conversation, attachments) {
  const added = unreadable(conversation, models.find(models.nameFor(conversation)), attachments);
  conversation.update({ waived: [...(conversation.summary.waived ?? []), ...added.map(({ id }) => id)] });
}

export async function remove(conversation) {
  await store.remove(conversation.id);
  drafts.eraseAll(placesIn(conversation));
}
