// Why there is no reply, in plain words. A failure is {kind, text}, and is stored with its turn.
// views/problems.js has the ways on for each kind.

import { ApiError } from "./api.js";
import { unreadParts } from "./attachments.js";
import { counted } from "./basics.js";
import * as models from "./models.js";
import { attachmentsIn } from "./prompt.js";
import { addedSize, promptSize } from "./sizes.js";

/** The attachments that the model cannot take in, and that the user has not agreed to go without. */
export function unreadable({ summary }, model, attachments) {
  return attachments.filter((one) => unreadParts(model, one).length && !summary.waived?.includes(one.id));
}

/** What is known to stand in the way of a request with these attachments, if anything. */
export function obstacle(conversation, attachments) {
  if (models.error()) return failureOf(models.error());
  if (!models.list()) return undefined;
  if (!models.list().length) return { kind: "no-model", text: "This server has no chat model yet." };
  const name = models.nameFor(conversation);
  const model = models.find(name);
  if (!model) return { kind: "model-gone", text: `The server no longer has ${name}.` };
  const [first, ...others] = unreadable(conversation, model, attachments);
  if (!first) return undefined;
  const inability = { picture: "see", sound: "hear", document: "see the scanned pages of" }[first.kind];
  const more = others.length ? `, nor take in ${counted(others.length, "more attachment")}` : "";
  return { kind: "unreadable", text: `${name} cannot ${inability} ${first.name}${more}.` };
}

/** The server's message as a clause: the request's field means nothing to a reader. */
export const causeOf = (error) => error.message.replace(/^(messages\S*|model|file_data): /, "").replace(/\.$/, "");

export function failureOf(error) {
  const failure = (kind, text) => ({ kind, text });
  if (!(error instanceof ApiError)) return failure("other", `Something went wrong in this page: ${error.message}`);
  if (error.code === "unreachable" || error.code === "cut_off") return failure("other", error.message);
  if (error.code === "model_not_found") return failure("model-gone", "The server no longer has this model.");
  switch (error.status) {
    case 400:
      return failure("refused", `The server did not accept this: ${causeOf(error)}.`);
    case 401:
      return failure("key", "The server needs a valid API key.");
    case 403:
      return failure("other", `The server turns this page away: ${causeOf(error)}.`);
    case 413:
      return failure("refused", `This is too large to send: ${causeOf(error)}. Try fewer attachments, or a new chat.`);
    case 429:
      return failure("other", "The server is busy with other requests. Try again in a moment.");
    default:
      return failure("other", `The server could not answer: ${causeOf(error)}.`);
  }
}

/** The real cause of a full context: the length of the conversation, or the largest part of what cannot be dropped. */
export async function overflowOf(model, system, history, mayDrop) {
  const orEndless = (counting) => counting.catch(() => Infinity); // The server refuses to count millions.
  const newest = history.slice(history.findLastIndex(({ role }) => role === "assistant") + 1);
  const room = `${model.id} reads at most ${counted(model.context_length, "token")}`;
  const least = await orEndless(promptSize(model, system, newest));
  if (!mayDrop && newest.length < history.length && least < model.context_length) {
    return { kind: "full", text: `This conversation has outgrown the context: ${room}.` };
  }

  const content = newest.map((turn) => turn.content).join("\n\n");
  const suspects = [
    ...(system ? [{ kind: "system", name: "The system prompt", part: { system } }] : []),
    { kind: "refused", name: "This message", part: { content } },
    ...attachmentsIn(newest).map((one) => ({ kind: "refused", name: one.name, part: { attachments: [one] } })),
  ];
  for (const suspect of suspects) suspect.size = await orEndless(addedSize(model, suspect.part));
  const { kind, name, size } = suspects.reduce((largest, one) => (one.size > largest.size ? one : largest));
  if (size === Infinity) return { kind, text: `${name} is too long: ${room}.` };
  const share = size < model.context_length && least < Infinity ? ` of the ${least.toLocaleString("en")} needed` : "";
  return { kind, text: `${name} takes ${counted(size, "token")}${share}, but ${room}.` };
}
