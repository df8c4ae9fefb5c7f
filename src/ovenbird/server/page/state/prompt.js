// What is sent for a conversation's turns.

import { canRead } from "./attachments.js";

const LEFT_OUT = {
  image_url: "[A picture is left out here, because you cannot see pictures.]",
  input_audio: "[A recording is left out here, because you cannot hear.]",
};

const textPart = (text) => ({ type: "text", text });

export const attachmentsIn = (turns) => turns.flatMap((turn) => turn.attachments ?? []);

/**
 * Many chat templates insist that roles alternate, so empty replies are left out and neighbours are joined.
 * `firstTurns` has the index of the turn with which each message begins.
 */
export function messagesOf(system, turns, model) {
  const joined = system ? [{ role: "system", parts: [textPart(system)], first: 0 }] : [];
  for (const [index, { role, content, attachments = [] }] of turns.entries()) {
    if (!content.trim() && !attachments.length) continue;
    if (joined.at(-1)?.role !== role) joined.push({ role, parts: [], first: index });
    joined.at(-1).parts.push(...attachments.flatMap((attachment) => partsOf(attachment, model)));
    if (content) joined.at(-1).parts.push(textPart(content));
  }
  return {
    messages: joined.map(({ role, parts }) => ({ role, content: contentOf(parts) })),
    firstTurns: joined.map(({ first }) => first),
  };
}

/** A note stands for what the model cannot take in, or it would invent it. */
function partsOf({ kind, name, parts }, model) {
  const readable = parts.map((part) => (canRead(model, part) ? part : textPart(LEFT_OUT[part.type])));
  return kind === "document" ? [textPart(`[File: ${name}]`), ...readable, textPart(`[End of ${name}]`)] : readable;
}

function contentOf(parts) {
  const merged = [];
  for (const part of parts) {
    const follows = part.type === "text" && merged.at(-1)?.type === "text";
    merged.push(follows ? textPart(`${merged.pop().text}\n\n${part.text}`) : part);
  }
  return merged.length === 1 && merged[0].type === "text" ? merged[0].text : merged;
}
