// Markdown as DOM nodes. markdown-it parses; its tokens become elements here, so no text is ever read as HTML.
// The content security policy forbids that. To update the library, copy dist/browser/markdown-it.esm.min.mjs from its
// npm package to vendor/markdown-it.js, and bring vendor/LICENSES.txt up to date.

import { fromTemplate } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

const MAX_DEPTH = 100;
const parser = new MarkdownIt({ html: false, linkify: true });
parser.validateLink = (address) => /^(https?|mailto):/i.test(address);

// CommonMark makes "2 + y" bold in x**2 + y**2. In a chat, stars between two operands are arithmetic.
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const before = this.src.charAt(start - 1);
    const after = this.src.charAt(start + run.length);
    if (this.src[start] !== "*" || !/[a-z\d)\]]/i.test(before) || !/[a-z\d(-]/i.test(after)) return run;
    // It may still close, as in **N**ational.
    return { ...run, can_open: false, can_close: run.can_close && !/\d/.test(after) };
  }
};

/** The text's top-level blocks. */
export function renderMarkdown(text) {
  const root = document.createElement("div");
  build(root, parser.parse(text, {}));
  return [...root.children];
}

/** Tokens are a flat list, in which `nesting` is 1 for an opening tag and -1 for a closing one. */
function build(root, tokens) {
  const open = [root];
  for (const token of tokens) {
    const parent = open.at(-1);
    if (token.hidden) continue; // the paragraphs of a tight list
    if (token.type === "inline") build(parent, token.children);
    else if (token.nesting === 0) parent.append(leaf(token, parent));
    else if (token.nesting === -1) open.pop();
    else open.push(open.length < MAX_DEPTH ? parent.appendChild(container(token)) : parent);
  }
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  // The page's own title is the only h1.
  const tag = token.tag.replace(/^h([1-5])$/, (_, level) => `h${Number(level) + 1}`);
  const node = document.createElement(tag);
  if (token.attrGet("start") !== null) node.start = token.attrGet("start");
  if (token.attrGet("style")) node.className = token.attrGet("style").replace("text-align:", "align-");
  return node;
}

function leaf(token, parent) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return Object.assign(document.createElement("code"), { textContent: token.content });
    case "softbreak":
    case "hardbreak":
      return document.createElement("br");
    case "hr":
      return document.createElement("hr");
    case "image": {
      // Loading it would tell another host what the conversation says, so it is only a link.
      const text = token.content || token.attrGet("src");
      return parent.closest("a") ? text : Object.assign(link(token.attrGet("src")), { textContent: text });
    }
    default:
      return token.content;
  }
}

function link(href) {
  return Object.assign(document.createElement("a"), { href, target: "_blank", rel: "noopener noreferrer" });
}

function codeBlock(token) {
  const view = fromTemplate("code-block");
  view.querySelector(".language").textContent = token.info.trim().split(/\s/)[0];
  view.querySelector("code").textContent = token.content.replace(/\n$/, "");
  return view;
}
