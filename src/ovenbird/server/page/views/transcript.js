// The shown path of a conversation. Views are kept between drawings, so an open editor or panel stays as it is.

import { historyOf } from "../state/actions.js";
import { counted } from "../state/basics.js";
import * as drafts from "../state/drafts.js";
import { attachmentsIn } from "../state/prompt.js";
import { skippedIn } from "../state/replies.js";
import * as writers from "../state/writers.js";
import { byId, fromTemplate, onAction, setChildren, setText } from "./dom.js";
import { fillProblem } from "./notice.js";
import { offersFor } from "./problems.js";
import { hold, reveal, whenNearTop } from "./scroller.js";
import { editorView, turnView, updateBranches, updateQuestion, updateReply } from "./turns.js";

const BATCH = 40; // A long conversation is drawn from its end, and this many more turns as the reader scrolls up.
const log = byId("turns");

export class Transcript {
  #conversation;
  #actions;
  #views = new Map(); // by turn
  #looks = new Map(); // what each view was last drawn from
  #editors = new Map(); // by turn
  #boundary = fromTemplate("boundary");
  #undrawn = Infinity; // the turns at the start that have no view yet
  #cancelNextBatch;
  #nextGrowth;
  #growthCost = 0; // in milliseconds

  /** `actions` is {answer, saveEdit, settle}. */
  constructor(conversation, actions) {
    this.#conversation = conversation;
    this.#actions = actions;
    onAction(this.#boundary, { undo: () => conversation.update({ overflow: "error" }) });
  }

  close() {
    this.#cancelNextBatch?.();
    clearTimeout(this.#nextGrowth);
  }

  draw() {
    const { id, path } = this.#conversation;
    const writer = writers.of(id);
    const skipped = skippedIn(this.#conversation, path);
    this.#undrawn = Math.max(0, Math.min(this.#undrawn, path.length - BATCH));
    const views = path.slice(this.#undrawn).flatMap((turn, offset) => {
      const index = this.#undrawn + offset;
      const view = this.#editorOf(turn) ?? this.#viewOf(turn, turn === path.at(-1));
      view.classList.toggle("dropped", index < skipped);
      return index === skipped && skipped ? [this.#boundary, view] : view;
    });
    setText(this.#boundary.querySelector("span"), `The model no longer sees the ${counted(skipped, "turn")} above`);
    setChildren(log, views);
    log.ariaBusy = String(Boolean(writer));
    for (const editor of this.#editors.values()) editor.querySelector(".primary").disabled = Boolean(writer);
    this.#cancelNextBatch?.();
    if (this.#undrawn) this.#cancelNextBatch = whenNearTop(() => this.drawFrom(this.#undrawn - BATCH));
    if (writer?.waiting) this.drawGrowing(writer.reply);
  }

  drawFrom(index) {
    this.#undrawn = Math.min(this.#undrawn, index);
    this.draw();
  }

  /** As `draw`, when only a reply that is being written has changed. It leaves most of the time to the user. */
  drawGrowing(reply) {
    const update = () => {
      const start = performance.now();
      const writer = writers.of(reply.conversation);
      if (writer && this.#views.has(writer.reply)) updateReply(this.#views.get(writer.reply), writer.reply, writer);
      this.#growthCost = performance.now() - start;
      this.#nextGrowth = writer?.waiting && setTimeout(update, 100); // for its clock
    };
    this.#nextGrowth ||= setTimeout(update, Math.max(16, 4 * this.#growthCost));
  }

  /** Scrolls to a turn of the shown path. */
  point(turn) {
    this.drawFrom(this.#conversation.before(turn).length - BATCH);
    const view = this.#editors.get(turn) ?? this.#views.get(turn);
    hold(view);
    view.animate({ background: ["var(--mark)", "transparent"] }, { duration: 2000, easing: "ease-in" });
  }

  #viewOf(turn, isLast) {
    const conversation = this.#conversation;
    const question = turn.role === "user" ? turn : conversation.turn(turn.parent);
    const answer = () => this.#actions.answer(question);
    const edit = () => this.#edit(turn);
    if (!this.#views.has(turn)) {
      const [previous, next] = [-1, 1].map((step) => () => this.#showSibling(turn, step));
      this.#views.set(turn, turnView(turn, { answer, edit, previous, next }));
    }
    const view = this.#views.get(turn);
    const siblings = conversation.siblings(turn);
    const writer = writers.of(conversation.id);
    const sizes = attachmentsIn([turn]).map(({ tokens }) => tokens);
    const looks = [isLast, siblings.length, writer?.reply === turn, turn.ending, turn.failure?.text, sizes].join();
    if (looks === this.#looks.get(turn) && !isLast) return view;
    this.#looks.set(turn, looks);

    updateBranches(view, siblings.indexOf(turn), siblings.length);
    if (turn.role === "user") updateQuestion(view, turn, isLast);
    else updateReply(view, turn, writer?.reply === turn ? writer : undefined);

    const problem = view.querySelector(".problem");
    problem.role = isLast ? "alert" : null;
    if (!turn.failure || !isLast) {
      fillProblem(problem, turn.failure?.text);
    } else {
      const attachments = attachmentsIn(conversation.path);
      const note = historyOf(conversation).includes(turn) ? "" : " A new message takes its place.";
      const offers = offersFor(conversation, turn.failure, { attachments, retry: answer, edit });
      fillProblem(problem, turn.failure.text + note, offers);
    }
    return view;
  }

  /** A turn is being edited for as long as it has a draft. */
  #editorOf(turn) {
    if (!this.#editors.has(turn) && drafts.has(turn.id)) {
      const draft = drafts.at(turn.id);
      const close = (message) => {
        draft.discard();
        this.#editors.delete(turn);
        if (message) this.#actions.saveEdit(turn, message);
        this.#actions.settle();
      };
      this.#editors.set(turn, editorView(turn, draft, { onSave: close, onCancel: () => close() }));
    }
    return this.#editors.get(turn);
  }

  #edit(turn) {
    drafts.at(turn.id).setText(turn.content);
    this.draw();
    this.#editors.get(turn).querySelector("textarea").focus({ preventScroll: true });
    reveal(this.#editors.get(turn), "nearest");
  }

  #showSibling(turn, step) {
    const siblings = this.#conversation.siblings(turn);
    const sibling = siblings[siblings.indexOf(turn) + step];
    this.#conversation.visit(sibling);
    // The view and the focus stay on the arrows, which now belong to another turn.
    const arrows = [...(this.#views.get(sibling)?.querySelectorAll(".branches button:enabled") ?? [])];
    const arrow = arrows.at(step < 0 ? 0 : -1);
    if (!arrow) return;
    reveal(arrow, "nearest");
    arrow.focus();
  }
}
