// A conversation is a tree of turns. Editing or regenerating a turn adds a sibling, so nothing is replaced.
//
//   question ─┬─ reply ── question ── reply
//             └─ reply (regenerated)          the page shows one path from a root to a leaf
//
// import.js lists the fields of a summary and of a turn.

import { newId, Signal } from "./basics.js";
import { defaultSettings } from "./preferences.js";
import * as store from "./store.js";

/** Gets the conversation. */
export const changed = new Signal();

const lastUse = (turn) => turn.visited ?? turn.created;

export class Conversation {
  #turns = new Map();
  #children = new Map(); // by parent, oldest first

  /** A new chat is not stored until its first message, and a deleted one is stored no more. */
  constructor(summary, { isStored }) {
    this.id = summary.id;
    this.summary = summary;
    this.isStored = isStored;
  }

  get settings() {
    return this.summary.settings ?? defaultSettings();
  }

  get turns() {
    return [...this.#turns.values()];
  }

  /** The turns that are shown: at each fork, the one that was last used. */
  get path() {
    const path = [];
    for (let turn = this.#lastUsedChild(null); turn; turn = this.#lastUsedChild(turn.id)) path.push(turn);
    return path;
  }

  turn(id) {
    return this.#turns.get(id);
  }

  /** The turns that lead to this one. */
  before(turn) {
    const earlier = [];
    for (let one = this.turn(turn.parent); one; one = this.turn(one.parent)) earlier.push(one);
    return earlier.reverse();
  }

  siblings(turn) {
    return this.#children.get(turn.parent) ?? [];
  }

  /** Takes in turns that were stored, or that another tab is writing. A tab stays on its own branch among the old. */
  absorb(turns) {
    for (const turn of turns.toSorted((a, b) => a.created - b.created)) {
      const known = this.turn(turn.id);
      const isBehind = known?.role === "assistant" && !turn.ending && (known.ending || turn.tokens < known.tokens);
      if (!known) this.#link(turn);
      else if (!isBehind) Object.assign(known, turn, { visited: known.visited });
    }
  }

  /** Adds a turn below `parent`, on the shown path. It is not stored until `keep`. */
  add(parent, fields) {
    const turn = { ...fields, id: newId(), conversation: this.id, parent: parent?.id ?? null, visited: undefined };
    turn.created = this.#now(turn);
    this.#link(turn);
    return turn;
  }

  keep(turns) {
    return this.update({ updated: Date.now() }, turns);
  }

  /** Takes back a turn that was never kept, so the branch that was shown before it returns. */
  discard(turn) {
    this.#turns.delete(turn.id);
    this.#children.set(turn.parent, this.siblings(turn).filter(({ id }) => id !== turn.id));
  }

  /** Makes the shown path lead through `turn`. */
  visit(turn) {
    const turned = [...this.before(turn), turn].filter((one) => this.#lastUsedChild(one.parent) !== one);
    for (const one of turned) one.visited = this.#now(one);
    if (turned.length) this.update({}, turned);
  }

  /** Stores changes to the summary, and turns that have changed. */
  async update(changes, turns = []) {
    Object.assign(this.summary, changes);
    changed.emit(this);
    if (this.isStored) await store.save(this.id, changes, turns);
  }

  /** Later than any use of the turn's siblings, even if those came from a machine whose clock is ahead. */
  #now(turn) {
    return Math.max(Date.now(), ...this.siblings(turn).map((sibling) => lastUse(sibling) + 1));
  }

  #link(turn) {
    this.#turns.set(turn.id, turn);
    this.#children.set(turn.parent, [...this.siblings(turn), turn]);
  }

  #lastUsedChild(id) {
    const children = this.#children.get(id) ?? [];
    return children.reduce((best, turn) => (lastUse(turn) >= lastUse(best) ? turn : best), children[0]);
  }
}
