// The shown path of a conversation. Views are kept between drawings, so an open editor or panel stays as it is.

import { byId, fromTemplate, setChildren } from "./dom.js";
import * as drafts from "./drafts.js";
import { editorView, turnView, updateBranches, updateQuestion, updateReply } from "./turns.js";

const log = byId("turns");
const scroller = byId("scroller");
const boundary = fromTemplate("boundary");

const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;

export class Transcript {
  #conversation;
  #actions;
  #views = new Map(); // by turn
  #editors = new Map(); // by turn

  /** `actions` is {answer, regenerate, saveEdit, cancelEdit, changeBranch}. */
  constructor(conversation, actions) {
    this.#conversation = conversation;
    this.#actions = actions;
  }

  /** Follows the end of the conversation, unless the reader has scrolled up. */
  draw() {
    const wasAtEnd = isAtEnd();
    const { path, writing } = this.#conversation;
    const views = path.map((turn) => this.#editorOf(turn) ?? this.#viewOf(turn, turn === path.at(-1)));
    const skipped = path.findLast((turn) => turn.role === "assistant")?.skipped;
    if (skipped) views.splice(skipped, 0, boundary);
    setChildren(log, views);
    log.ariaBusy = String(writing !== null);
    for (const editor of this.#editors.values()) editor.querySelector(".primary").disabled = writing !== null;
    if (wasAtEnd) this.scrollToEnd();
  }

  /** As `draw`, when only the reply at the end has changed. */
  drawGrowing(reply) {
    if (!this.#views.has(reply)) return this.draw();
    const wasAtEnd = isAtEnd();
    updateReply(this.#views.get(reply), reply, !reply.ending);
    if (wasAtEnd) this.scrollToEnd();
  }

  scrollToEnd() {
    scroller.scrollTop = scroller.scrollHeight;
  }

  #viewOf(turn, isLast) {
    if (!this.#views.has(turn)) {
      const view = turnView(turn, {
        answer: () => this.#actions.answer(turn),
        regenerate: () => this.#actions.regenerate(turn),
        edit: () => this.#edit(turn),
        previous: () => this.#showSibling(turn, -1),
        next: () => this.#showSibling(turn, 1),
      });
      this.#views.set(turn, view);
    }
    const view = this.#views.get(turn);
    const siblings = this.#conversation.siblings(turn);
    updateBranches(view, siblings.indexOf(turn), siblings.length);
    if (turn.role === "user") updateQuestion(view, turn, isLast);
    else updateReply(view, turn, isLast && this.#conversation.writing !== null);
    return view;
  }

  /** A turn is being edited for as long as it has a draft. */
  #editorOf(turn) {
    if (!this.#editors.has(turn) && drafts.load(turn.id) !== null) {
      const close = () => {
        drafts.remove(turn.id);
        this.#editors.delete(turn);
      };
      const editor = editorView(turn, {
        onSave: (content) => {
          close();
          this.#actions.saveEdit(turn, content);
        },
        onCancel: () => {
          close();
          this.#actions.cancelEdit();
        },
      });
      this.#editors.set(turn, editor);
    }
    return this.#editors.get(turn);
  }

  #edit(turn) {
    drafts.save(turn.id, turn.content);
    this.draw();
    this.#editors.get(turn)?.querySelector("textarea").focus();
  }

  #showSibling(turn, step) {
    const siblings = this.#conversation.siblings(turn);
    const sibling = siblings[siblings.indexOf(turn) + step];
    this.#conversation.update({ leaf: sibling.id });
    this.#actions.changeBranch();
    // Focus stays on the arrows, which now belong to another view.
    const arrows = [...(this.#views.get(sibling)?.querySelectorAll(".branches button:enabled") ?? [])];
    arrows.at(step < 0 ? 0 : -1)?.focus();
  }
}
