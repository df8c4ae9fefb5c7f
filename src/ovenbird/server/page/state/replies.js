// Having the model write a reply: the request, and how its stream becomes a turn.

import { streamChat } from "./api.js";
import { unreadParts } from "./attachments.js";
import { oneAtATime, pause } from "./basics.js";
import { failureOf, obstacle, overflowOf } from "./failures.js";
import * as models from "./models.js";
import { attachmentsIn, messagesOf } from "./prompt.js";
import * as store from "./store.js";
import * as writers from "./writers.js";

const SAVE_MILLISECONDS = 200; // between the saves of a growing reply

/** How many of these turns the latest reply among them went without, unless the user has asked for them back. */
export function skippedIn({ summary }, turns) {
  const latest = turns.findLast((turn) => turn.role === "assistant");
  return summary.overflow === "error" ? 0 : (latest?.skipped ?? 0);
}

/**
 * Adds a reply to `history`, and resolves to the failure if there was one. That is stored with the reply, or with the
 * question if this was to be its first.
 */
export async function writeReply(conversation, history) {
  const question = history.at(-1);
  const writing = new Writing(conversation, history);
  const { reply } = writing;
  if (question.failure) conversation.update({}, [Object.assign(question, { failure: undefined })]);
  const failure = await writing.run();

  // The outcome is stored before it is shown, so a reload never takes back what the user has seen.
  const isVoid = writers.isVoid(reply);
  const isUnanswered = conversation.siblings(reply).length === 1;
  const marked = isVoid ? failure && isUnanswered && question : reply;
  if (marked) await store.saveTurn({ ...marked, failure });
  if (isVoid) conversation.discard(reply);
  if (marked) conversation.keep([Object.assign(marked, { failure })]);
  writers.end(conversation);
  if (!conversation.isStored) store.remove(conversation.id); // The last save may have come after its deletion.
  models.refresh(); // A model that has loaded knows its context and its abilities for sure.
  return failure;
}

class Writing {
  #conversation;
  #history;
  #controller = new AbortController();
  #isOver = false;

  constructor(conversation, history) {
    this.#conversation = conversation;
    this.#history = history;
    const skipped = skippedIn(conversation, conversation.path.slice(0, history.length + 1)); // a guess, until the end
    const fields = { role: "assistant", content: "", reasoning: "", tokens: 0, skipped };
    this.reply = conversation.add(history.at(-1), { ...fields, model: models.nameFor(conversation) });
    this.waiting = { text: "Waiting for the server", since: Date.now() };
    writers.begin(conversation, this);
  }

  stop() {
    this.#controller.abort();
  }

  async run() {
    const { signal } = this.#controller;
    const stopped = new Promise((resolve) => signal.addEventListener("abort", () => resolve()));
    const saveNow = () => this.#save();
    addEventListener("pagehide", saveNow);
    const failure = await Promise.race([stopped, this.#attempt().catch(failureOf)]);
    removeEventListener("pagehide", saveNow);
    this.#isOver = true;
    this.reply.ending = failure ? "failed" : (this.reply.ending ?? "stopped");
    return failure && { ...failure, model: this.reply.model };
  }

  async #attempt() {
    const conversation = this.#conversation;
    const { reply } = this;
    await models.refresh();
    const attachments = attachmentsIn(this.#history);
    const inTheWay = obstacle(conversation, attachments);
    if (inTheWay || this.#isOver) return inTheWay;

    const model = models.find(models.nameFor(conversation));
    if (!conversation.summary.model) conversation.update({ model: model.id });
    reply.model = model.id;
    reply.missing = attachments.filter((attachment) => unreadParts(model, attachment).length).length;
    if (!model.loaded) this.#wait(`Loading ${model.id}`);

    const { system, ...settings } = conversation.settings;
    const overflow = conversation.summary.overflow ?? (reply.skipped ? "drop_oldest" : undefined);
    const { messages, firstTurns } = messagesOf(system, this.#history, model);
    try {
      const request = { ...settings, model: model.id, messages, overflow };
      for await (const chunk of streamChat(request, this.#controller.signal)) this.#take(chunk, firstTurns);
    } catch (error) {
      if (error.code !== "context_length_exceeded") throw error;
      await models.refresh();
      return overflowOf(models.find(model.id) ?? model, system, this.#history, overflow === "drop_oldest");
    }
  }

  #take({ choices: [choice], usage, timings, prompt_progress: progress, dropped_indices: dropped }, firstTurns) {
    if (this.#isOver) return;
    const { reply } = this;
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (content || reasoning) {
      reply.content += content ?? "";
      reply.reasoning += reasoning ?? "";
      reply.tokens += 1; // Close enough until the true count comes, at the end.
      this.waiting = undefined;
    } else if (this.waiting) {
      this.#wait(this.#beingRead, progress && progress.processed / progress.total);
    }
    if (progress) reply.promptTokens = progress.total;
    if (timings) reply.seconds = timings.predicted_ms / 1000;
    if (usage) Object.assign(reply, { promptTokens: usage.prompt_tokens, tokens: usage.completion_tokens });
    if (choice?.finish_reason) {
      reply.ending = choice.finish_reason;
      reply.skipped = dropped ? firstTurns[dropped.at(-1) + 1] : 0;
    }
    this.#publish();
  }

  get #beingRead() {
    const [first, ...others] = attachmentsIn(this.#history.slice(-1));
    if (!first) return "Reading the conversation";
    const verb = { picture: "Looking at", sound: "Listening to", document: "Reading" }[first.kind];
    return others.length ? "Reading the attachments" : `${verb} ${first.name}`;
  }

  #wait(text, progress) {
    this.waiting = { ...this.waiting, text, progress };
    this.#publish();
  }

  #publish() {
    writers.grew.emit(this.reply);
    this.#shareAndSave();
  }

  #shareAndSave = oneAtATime(async () => {
    if (!this.#isOver) writers.share(this);
    await Promise.all([this.#save(), pause(SAVE_MILLISECONDS)]);
  });

  #save() {
    return this.#isOver || writers.isVoid(this.reply) || store.saveTurn(this.reply);
  }
}
