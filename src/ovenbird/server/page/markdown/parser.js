// Markdown as models write it. CommonMark would lose the stars, underscores and backslashes of their formulas, names and
// paths, so those are text here unless they are plainly markup.

import MarkdownIt from "../vendor/markdown-it.js";
import { formulaLines, inlineFormula, protectBars } from "./formula-rules.js";

const NEARBY = 200; // characters to look at, so that no rule is quadratic
const PATH = /^\W*(?:[a-z]:\\|\\\\\w|%\w+%\\)|\\[a-z\d]/i;

const parser = new MarkdownIt({ html: false, linkify: true });
parser.validateLink = (address) => /^(https?|mailto):/i.test(address);
parser.core.ruler.before("block", "protect_bars", protectBars);
parser.block.ruler.before("lheading", "formula_lines", formulaLines, { alt: ["paragraph"] });
parser.inline.ruler.before("escape", "formula", inlineFormula);
parser.inline.ruler.before("escape", "backslash", literalBackslash);

parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const before = this.src.slice(Math.max(0, start - NEARBY), start);
    const after = this.src.slice(start + run.length, start + run.length + NEARBY);
    if (this.src[start] === "_" && !mayEmphasise(run, before, after)) return { ...run, can_open: false, can_close: false };
    // Stars between two operands are arithmetic, as in x**2 + y**2. They may still close, as in **N**ational.
    const isOperator = this.src[start] === "*" && /[a-z\d)\]}]/i.test(before.slice(-1)) && /^[a-z\d({-]/i.test(after);
    return isOperator ? { ...run, can_open: false, can_close: run.can_close && !/^\d/.test(after) } : run;
  }
};

/** Not the underscores of v_{i}, (a+b)_1, /_next or __init__. */
function mayEmphasise(run, before, after) {
  if (after.startsWith("{")) return false;
  if (!run.can_open) return true;
  return !/[)\]}/\\.|]/.test(before.slice(-1)) && !(run.length === 2 && /^\w+__/.test(after));
}

/** A backslash escapes only what could be markup, and nothing in a path or a regular expression. */
function literalBackslash(state, isSilent) {
  const { src, pos } = state;
  if (src[pos] !== "\\") return false;
  const before = src.slice(Math.max(0, pos - NEARBY), pos).split(/\s/).at(-1);
  const after = src.slice(pos, Math.min(state.posMax, pos + NEARBY)).split(/\s/)[0];
  const escapes = /^\\[*_`#|~$<>]/.test(after) || (/^\d+$/.test(before) && after === "\\.");
  if (escapes && !PATH.test(before + after)) return false;
  const [text] = after.match(/^\\(?:[\\_]|\*(?!\*))?/);
  if (!isSilent) state.pending += text;
  state.pos += text.length;
  return true;
}

/** The text's top-level blocks, as {tokens, source}. Two with the same `source` look the same. */
export function parseBlocks(text) {
  const found = {};
  const lines = text.split(/\r\n?|\n/);
  const tokens = parser.parse(text, found);
  const links = JSON.stringify(found.references ?? ""); // A later definition changes an earlier block.
  const blocks = [];
  for (const token of tokens) {
    const startsBlock = token.level === 0 && token.nesting >= 0;
    if (startsBlock) blocks.push({ tokens: [], source: links + lines.slice(...token.map).join("\n") });
    blocks.at(-1).tokens.push(token);
  }
  return blocks;
}

/** The text with a closing fence if it ends in code, so that what follows it is not code too. */
export function closeFence(text) {
  const last = parser.parse(`${text}\n\nmore`, {}).at(-1);
  return last.type === "fence" ? `${text.trimEnd()}\n${last.markup}` : text;
}
