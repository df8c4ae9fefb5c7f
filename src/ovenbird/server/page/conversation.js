// A conversation is a tree of turns. Editing or regenerating a turn adds a sibling, so nothing is replaced.
//
//   question ─┬─ reply ── question ── reply
//             └─ reply (regenerated)          the page shows one path from a root to a leaf
//
// A turn is {id, conversation, parent, created, role, content}. A question adds {images, refused},
// and a reply adds {model, reasoning, tokens, seconds, ending, skipped}.

import * as store from "./store.js";

const MAX_TITLE_LENGTH = 80;

// crypto.randomUUID is missing over plain HTTP.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Conversation {
  /** `leaf` is the turn that the shown path leads through. */
  summary;
  /** The AbortController of the reply that this tab is writing. */
  writing = null;
  #turns = new Map();
  #children = new Map(); // by parent, oldest first

  constructor(id = newId()) {
    this.id = id;
    this.summary = { id, title: "", updated: 0, model: "", leaf: null };
  }

  get isEmpty() {
    return this.#turns.size === 0;
  }

  get turns() {
    return [...this.#turns.values()];
  }

  /** The turns that are shown: those down to `leaf`, then the newest at each step below it. */
  get path() {
    const path = [];
    for (let turn = this.#turns.get(this.summary.leaf); turn; turn = this.#turns.get(turn.parent)) path.push(turn);
    path.reverse();
    for (let turn = this.#newestChild(path.at(-1)); turn; turn = this.#newestChild(turn)) path.push(turn);
    return path;
  }

  before(turn) {
    const { path } = this;
    return path.slice(0, path.indexOf(turn));
  }

  siblings(turn) {
    return this.#children.get(turn.parent);
  }

  /** Takes in what is stored. A tab that has the conversation open stays on its own branch. */
  async load() {
    const [summary, turns] = await Promise.all([store.loadSummary(this.id), store.loadTurns(this.id)]);
    if (this.isEmpty) Object.assign(this.summary, summary);
    else if (summary) this.summary.title = summary.title;
    for (const turn of turns.sort((a, b) => a.created - b.created)) {
      const known = this.#turns.get(turn.id);
      if (!known) this.#link(turn);
      else if (!known.ending && !this.writing) Object.assign(known, turn); // a reply from another tab has grown
    }
  }

  /** Adds a turn below `parent` and shows it. It is not stored until `keep`. */
  add(parent, fields) {
    const turn = { ...fields, id: newId(), conversation: this.id, parent: parent?.id ?? null, created: Date.now() };
    this.#link(turn);
    this.summary.leaf = turn.id;
    this.summary.title ||= [...turn.content.trim().replace(/\s+/g, " ")].slice(0, MAX_TITLE_LENGTH).join("") || "Image";
    return turn;
  }

  keep(turns) {
    return this.update({ leaf: this.summary.leaf, model: this.summary.model, updated: Date.now() }, turns);
  }

  /** Takes back a turn that was never kept, and shows `leaf` again. */
  discard(turn, leaf) {
    this.#turns.delete(turn.id);
    this.#children.set(turn.parent, this.siblings(turn).filter((sibling) => sibling !== turn));
    this.summary.leaf = leaf;
  }

  update(changes, turns = []) {
    Object.assign(this.summary, changes);
    return store.save(this.summary, changes, turns);
  }

  #link(turn) {
    this.#turns.set(turn.id, turn);
    this.#children.set(turn.parent, [...(this.siblings(turn) ?? []), turn]);
  }

  #newestChild(turn) {
    return this.#children.get(turn?.id ?? null)?.at(-1);
  }
}
