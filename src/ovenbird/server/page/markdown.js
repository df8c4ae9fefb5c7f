// The Markdown that chat models write, as DOM nodes. Text only ever enters text nodes, so it cannot become HTML.
// Images are shown as links: fetching one would tell its host what the model was made to write into the address.

const MAX_DEPTH = 12;

const FENCE = /^( *)(`{3,}|~{3,}) *([^`\s]*)[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;

// Spans are bounded in length, so that a text full of unclosed marks takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^\]]{1,300})\]\((?<address>(?:https?:\/\/|mailto:)[^\s)]{1,2000})\)/,
    /\*\*(?<strong>[^\s*].{0,1000}?|\*.{1,1000}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,1000}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,500}?)(?<!\s)\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

/** A cursor over lines. */
class Lines {
  constructor(lines) {
    this.lines = lines;
    this.at = 0;
  }
  peek(ahead = 0) {
    return this.lines[this.at + ahead];
  }
  take() {
    return this.lines[this.at++];
  }
  takeWhile(belongs) {
    const taken = [];
    while (this.peek() !== undefined && belongs(this.peek())) taken.push(this.take());
    return taken;
  }
}

function blocks(source, depth) {
  if (depth > MAX_DEPTH) return [element("p", [source.join("\n")])];
  const lines = new Lines(source);
  const nodes = [];
  while (lines.peek() !== undefined) {
    if (lines.peek().trim()) nodes.push((readerFor(lines) ?? paragraph)(lines, depth));
    else lines.take();
  }
  return nodes;
}

/** The function that reads the block at the cursor, unless that is plain text. */
function readerFor(lines) {
  const line = lines.peek();
  if (FENCE.test(line)) return codeBlock;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(lines.peek(1) ?? "")) return table;
}

function paragraph(lines) {
  return element("p", spans(lines.takeWhile((line) => line.trim() && !readerFor(lines)).join("\n")));
}

function heading(lines) {
  const [, marks, title] = HEADING.exec(lines.take());
  return element(`h${Math.min(marks.length + 1, 6)}`, spans(title));
}

function rule(lines) {
  lines.take();
  return element("hr");
}

function quote(lines, depth) {
  const quoted = lines.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", blocks(quoted, depth + 1));
}

/** While a reply is streaming, the closing fence has often not come yet. */
function codeBlock(lines) {
  const [, indent, fence, language] = FENCE.exec(lines.take());
  const code = lines.takeWhile((line) => !line.trim().startsWith(fence)).map((line) => dedent(line, indent.length));
  lines.take();
  const copy = element("button", ["Copy"]);
  copy.dataset.action = "copy-code";
  const caption = element("figcaption", [element("span", [language]), copy]);
  return element("figure", [caption, element("pre", [element("code", [code.join("\n")])])]);
}

function list(lines, depth) {
  const [, indent, start] = ITEM.exec(lines.peek());
  const items = [];
  for (let item; (item = ITEM.exec(lines.peek() ?? "")) && !item[2] === !start; ) {
    const width = item[0].length;
    const first = lines.take().slice(width);
    const rest = lines.takeWhile((line) => !line.trim() || line.startsWith(`${indent}  `));
    items.push(element("li", blocks([first, ...rest.map((line) => dedent(line, width))], depth + 1)));
  }
  return start ? element("ol", items, { start: Number(start) }) : element("ul", items);
}

function table(lines) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", cells.map((cell) => element(tag, spans(cell.trim()))));
  };
  const head = row(lines.take(), "th");
  lines.take();
  const body = lines.takeWhile((line) => line.includes("|")).map((line) => row(line, "td"));
  return element("table", [element("thead", [head]), element("tbody", body)]);
}

function dedent(line, width) {
  return line.slice(Math.min(width, line.search(/[^ ]|$/)));
}

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, label, address, strong, del, em }) {
  if (code) return element("code", [code]);
  if (label) return element("a", spans(label), { href: address, target: "_blank", rel: "noopener noreferrer" });
  if (strong) return element("strong", spans(strong));
  if (del) return element("del", spans(del));
  if (em) return element("em", spans(em));
  return escaped;
}
