// Sizes in tokens. Only the server can count them, and each model counts differently.

import { countTokens } from "./api.js";
import { unreadParts } from "./attachments.js";
import { Signal } from "./basics.js";
import { messagesOf } from "./prompt.js";

/** An attachment's `tokens` have changed. */
export const changed = new Signal();

const counts = new WeakMap(); // {model, done}, by attachment

export const promptSize = (model, system, turns) => countTokens(model.id, messagesOf(system, turns, model).messages);

/** The tokens that a system prompt, a text or attachments add to a prompt. */
export async function addedSize(model, { system, content = "", attachments }) {
  const size = await promptSize(model, system, [{ role: "user", content: `${content}?`, attachments }]);
  return size - (await promptSize(model, "", [{ role: "user", content: "?" }]));
}

/** Sets the attachment's `tokens`. It has none if the model cannot take it in, or the server did not answer. */
export function measure(attachment, model) {
  if (counts.get(attachment)?.model !== model.id) {
    const isReadable = !unreadParts(model, attachment).length;
    const counting = isReadable ? addedSize(model, { attachments: [attachment] }) : Promise.resolve();
    const done = counting
      .catch(() => undefined)
      .then((tokens) => {
        if (counts.get(attachment).done !== done) return; // The model has been changed since.
        attachment.tokens = tokens;
        changed.emit();
      });
    counts.set(attachment, { model: model.id, done });
  }
  return counts.get(attachment).done;
}
