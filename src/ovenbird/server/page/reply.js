// Having the model write a reply: what is sent, and how the stream becomes a turn.

import { streamChat } from "./api.js";
import * as settings from "./settings.js";
import * as store from "./store.js";

/**
 * Adds a reply to `history`, and calls `onProgress(reply)` as it grows. A reply that ends with nothing in it is taken
 * back, so the branch that was shown before returns.
 *
 * With `mayDrop`, the server leaves out the oldest turns if the context is full. The reply's `skipped` counts them. The
 * server says so only at the end, so until then it is the given guess.
 */
export async function writeReply(conversation, history, { model, mayDrop, skipped, onProgress }) {
  const { messages, firstTurns } = messagesOf(history);
  const request = { model, messages, ...settings.sampling(), ...(mayDrop && { overflow: "drop_oldest" }) };
  const shownBefore = conversation.summary.leaf;
  const fields = { role: "assistant", content: "", reasoning: "", tokens: 0, seconds: 0, model, skipped };
  const reply = conversation.add(history.at(-1), fields);
  conversation.writing = new AbortController();
  const { signal } = conversation.writing;
  const save = oneAtATime(() => signal.aborted || store.saveTurn(reply));
  let start;
  onProgress(reply);
  try {
    for await (const { choices, usage, dropped_indices: dropped } of streamChat(request, settings.apiKey(), signal)) {
      const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
      if (content || reasoning) {
        reply.content += content ?? "";
        reply.reasoning += reasoning ?? "";
        reply.tokens += 1; // Close enough until the true count comes, at the end.
        if (start) save();
        else conversation.keep([reply]);
        start ??= performance.now();
        reply.seconds = (performance.now() - start) / 1000;
      }
      if (choices[0]?.finish_reason) reply.skipped = dropped ? firstTurns[dropped.at(-1) + 1] : 0;
      reply.ending ??= choices[0]?.finish_reason;
      reply.tokens = usage?.completion_tokens ?? reply.tokens;
      onProgress(reply);
    }
  } catch (error) {
    reply.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) throw error;
  } finally {
    const isEmpty = !start && ["stopped", "failed"].includes(reply.ending);
    if (isEmpty) conversation.discard(reply, shownBefore);
    else if (signal.reason !== "deleted") await conversation.keep([reply]);
    conversation.writing = null;
  }
}

/**
 * Many chat templates insist that roles alternate, so empty replies are left out and neighbours are joined.
 * `firstTurns` has the index of the turn with which each message begins.
 */
function messagesOf(turns) {
  const system = settings.systemPrompt();
  const joined = system ? [{ role: "system", texts: [system], images: [], first: 0 }] : [];
  for (const [index, { role, content, images = [] }] of turns.entries()) {
    if (!content.trim() && !images.length) continue;
    if (joined.at(-1)?.role !== role) joined.push({ role, texts: [], images: [], first: index });
    if (content) joined.at(-1).texts.push(content);
    joined.at(-1).images.push(...images);
  }
  return {
    messages: joined.map(({ role, texts, images }) => ({ role, content: contentOf(texts, images) })),
    firstTurns: joined.map(({ first }) => first),
  };
}

function contentOf(texts, images) {
  const text = texts.join("\n\n");
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

/** Calls that come while `work` runs are folded into one more run after it. */
function oneAtATime(work) {
  let running = false;
  let due = false;
  return async () => {
    due = true;
    if (running) return;
    running = true;
    while (due) {
      due = false;
      await work();
    }
    running = false;
  };
}
