// Markdown as DOM nodes. The parser's tokens become elements here, so no text is ever read as HTML.
// The content security policy forbids that.

import { element, fromTemplate, patch } from "../views/dom.js";
import { colour, typeset } from "./libraries.js";
import { parseBlocks } from "./parser.js";

const MAX_DEPTH = 100;
const drawn = new WeakMap(); // {text, sources}, by view

/** Only blocks that have changed are built again, and those are patched, so a growing reply can be selected and copied. */
export function drawMarkdown(view, text) {
  const before = drawn.get(view);
  if (before?.text === text) return;
  const blocks = parseBlocks(text);
  for (const [index, { tokens, source }] of blocks.entries()) {
    if (before?.sources[index] === source) continue;
    const holder = element("div");
    build(holder, tokens);
    if (view.children[index]) patch(view.children[index], holder.firstChild);
    else view.append(holder.firstChild);
  }
  while (view.children.length > blocks.length) view.lastChild.remove();
  drawn.set(view, { text, sources: blocks.map(({ source }) => source) });
}

/** Tokens are a flat list, in which `nesting` is 1 for an opening tag and -1 for a closing one. */
function build(root, tokens) {
  const open = [root];
  for (const [index, token] of tokens.entries()) {
    const parent = open.at(-1);
    const isBesideDisplay = [tokens[index - 1], tokens[index + 1]].some((other) => other?.meta?.isDisplay);
    if (token.hidden || (token.tag === "br" && isBesideDisplay)) continue; // Hidden are a tight list's paragraphs.
    if (token.type === "inline") build(parent, token.children);
    else if (token.nesting === 0) parent.append(leaf(token, parent));
    else if (token.nesting === -1) open.pop();
    else open.push(open.length < MAX_DEPTH ? addContainer(parent, token) : parent);
  }
}

function addContainer(parent, token) {
  if (token.tag === "a") return parent.appendChild(link(token.attrGet("href")));
  // The page's own title is the only h1.
  const node = element(token.tag.replace(/^h([1-5])$/, (_, level) => `h${Number(level) + 1}`));
  if (token.attrGet("start") !== null) node.start = token.attrGet("start");
  if (token.attrGet("style")) node.className = token.attrGet("style").replace("text-align:", "align-");
  parent.append(token.tag === "table" ? element("div", { className: "table scrolls" }, node) : node);
  return node;
}

function leaf(token, parent) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "formula":
      return formula(token.content, token.markup, token.meta.isDisplay);
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
      return element("br");
    case "hr":
      return element("hr");
    case "image": {
      // Loading it would tell another host what the conversation says, so it is only a link.
      const text = token.content || token.attrGet("src");
      return parent.closest("a") ? text : link(token.attrGet("src"), text);
    }
    default:
      return token.content;
  }
}

const link = (href, ...children) => element("a", { href, target: "_blank", rel: "noopener noreferrer" }, ...children);

function formula(tex, written, isDisplay) {
  const view = element("span", { className: isDisplay ? "formula display scrolls" : "formula", title: tex }, written);
  typeset(view, tex, isDisplay);
  return view;
}

function codeBlock({ info, content }) {
  const language = info.trim().split(/\s/)[0];
  if (language === "math") return formula(content, content, true);
  const view = fromTemplate("code-block");
  const code = view.querySelector("code");
  view.querySelector(".language").textContent = language;
  code.textContent = content.replace(/\n$/, "");
  code.dataset.language = language; // so that `patch` keeps no block whose language has changed
  if (language) colour(code, language);
  return view;
}
