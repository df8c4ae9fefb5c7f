// markdown-it rules that find TeX: between \( and \), \[ and \], $$ or $, or in an environment such as align.

const MAX_LENGTH = 4000;
const MAX_LINES = 100;
const CLOSERS = { "\\(": "\\)", "\\[": "\\]", $$: "$$", $: "$" };
const ENVIRONMENT = String.raw`\\begin\{(?:equation|align|alignat|aligned|gather|multline|cases|array|[bpv]?matrix)\*?\}`;
const OPENER = new RegExp(String.raw`\\[([]|\$\$?|${ENVIRONMENT}`, "y");
const DISPLAY_OPENER = new RegExp(String.raw`(?<!\\)\\\[|\$\$|${ENVIRONMENT}`, "g");
const IN_A_ROW = /`[^`]*`|\$[^\s$](?:[^$]{0,400}[^\s$])?\$(?![\w{])|\\\(.{1,400}?\\\)/g;
const SURELY_TEX = /[\\^_=]/;

const closerOf = (opener) => CLOSERS[opener] ?? opener.replace("begin", "end");

/** Adds a token "formula", whose `content` is the TeX and whose `markup` is all that was written. */
export function inlineFormula(state, isSilent) {
  OPENER.lastIndex = state.pos;
  const opener = OPENER.exec(state.src)?.[0];
  if (!opener) return false;
  const rest = state.src.slice(state.pos + opener.length, Math.min(state.posMax, state.pos + MAX_LENGTH));
  const closer = closerOf(opener);
  const length = opener === "$" ? rest.search(/(?<!\\)\$/) : rest.indexOf(closer);
  const inner = rest.slice(0, length);
  if (length < 0 || !inner.trim() || inner.includes("`")) return false;
  if (opener.startsWith("$") && !isFormula(inner, opener, rest.charAt(length + closer.length))) return false;

  const markup = opener + inner + closer;
  state.pos += markup.length;
  if (isSilent) return true;
  const isAlone = markup === state.src.trim() || /^\s/.test(inner);
  if (opener === "\\[" && !isAlone && !SURELY_TEX.test(inner)) {
    state.pending += `[${inner}]`; // escaped brackets, as in \[1\]
  } else {
    const meta = { isDisplay: opener !== "$" && opener !== "\\(" };
    Object.assign(state.push("formula", "", 0), { content: opener in CLOSERS ? inner : markup, markup, meta });
  }
  return true;
}

/** Whether what stands between dollar signs is a formula, and not what lies between two prices or shell variables. */
function isFormula(inner, dollars, next) {
  if (dollars === "$$") return !inner.startsWith("$") && (SURELY_TEX.test(inner) || !/[a-z]{3}|^ [a-z]{2} $|^\W*$/i.test(inner));
  if (/[\w{]/.test(next) || inner.includes("\n") || /^\{\w+\}\W*$|\*\*$|[(/:]$/.test(inner)) return false;
  const [opensTight, closesTight] = [/^\S/.test(inner), /\S$/.test(inner)];
  if (opensTight && closesTight) return SURELY_TEX.test(inner) || !/^\d.*\s[a-z]{2}/i.test(inner);
  return !opensTight && !closesTight && (SURELY_TEX.test(inner) || /^ [a-z] $/i.test(inner));
}

/** In a table, the bars in formulas, as in $|x|$, must not end their cells. */
export function protectBars(state) {
  const isText = (found) => found.startsWith("`") || /^\$\d[^\\^_]*$/.test(found);
  const protect = (found) => (isText(found) ? found : found.replace(/\\?\|/g, "\\|"));
  let fence = "";
  let isTable = false;
  const lines = state.src.split("\n").map((line, index, all) => {
    const marker = line.match(/^\s*(```+|~~~+)/)?.[1];
    if (marker) fence = fence && marker.startsWith(fence) ? "" : fence || marker;
    const startsTable = /^[ |:-]+$/.test(all[index + 1] ?? "") && all[index + 1].includes("-");
    isTable = !fence && /^ {0,3}\|/.test(line) && (isTable || startsTable);
    return isTable ? line.replace(IN_A_ROW, protect) : line;
  });
  state.src = lines.join("\n");
}

/** Makes one paragraph of the lines of a displayed formula, where "=" would underline a heading and "- c" start a list. */
export function formulaLines(state, first, end, isSilent) {
  const lineAt = (line) => state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]);
  const opening = unclosedOpener(lineAt(first).replace(/`[^`]*`/g, "code"));
  if (!opening) return false;
  const startsLine = opening.index === 0;
  const limit = Math.min(end, first + MAX_LINES);
  const isClosing = (line) => line < limit && lineAt(line).includes(closerOf(opening[0]));
  const interrupts = (line) => /^(```|~~~)/.test(lineAt(line)) || (state.isEmpty(line) && !startsLine);

  let last = first + 1;
  while (last < limit && !isClosing(last) && !interrupts(last)) last += 1;
  if (!isClosing(last)) {
    if (!startsLine) return false;
    // It is still being written, or was cut short.
    for (last = first; last + 1 < limit && !state.isEmpty(last + 1) && !interrupts(last + 1); ) last += 1;
  }
  if (isSilent) return true;

  state.line = last + 1;
  const content = state.getLines(first, state.line, state.blkIndent, false).trim();
  state.push("paragraph_open", "p", 1).map = [first, state.line];
  Object.assign(state.push("inline", "", 0), { content, children: [] });
  state.push("paragraph_close", "p", -1);
  return true;
}

function unclosedOpener(line) {
  DISPLAY_OPENER.lastIndex = 0;
  for (let found; (found = DISPLAY_OPENER.exec(line)); ) {
    const closer = closerOf(found[0]);
    const close = line.indexOf(closer, DISPLAY_OPENER.lastIndex);
    if (close < 0) return found;
    DISPLAY_OPENER.lastIndex = close + closer.length;
  }
}
