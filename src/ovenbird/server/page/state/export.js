// Conversations as files, each {name, blob}.

import { closeFence } from "../markdown/parser.js";
import * as library from "./library.js";
import * as store from "./store.js";

export const VERSION = 2;

/** The path that is shown, for reading. */
export function asMarkdown({ summary, settings, path }) {
  const sections = [`# ${summary.title}`];
  if (settings.system) sections.push("## System prompt", closeFence(settings.system));
  for (const { role, model, content, attachments = [] } of path) {
    sections.push(role === "user" ? "## You" : `## ${model || "Assistant"}`, ...attachments.flatMap(attachmentSections));
    if (content) sections.push(closeFence(content));
  }
  return { name: `${summary.title}.md`, blob: new Blob([`${sections.join("\n\n")}\n`], { type: "text/markdown" }) };
}

function attachmentSections({ kind, name, parts }) {
  const label = name.replace(/[\\`*_[\]<>]/g, "\\$&");
  const shown = parts.flatMap(({ text, image_url: image }) => (image ? `![${label}](${image.url})` : fenced(text)));
  return kind === "picture" ? shown : [`*Attached: ${label}*`, ...shown];
}

function fenced(text) {
  if (!text) return [];
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}\n${text.trimEnd()}\n${fence}`;
}

const json = (summary, turns) => JSON.stringify({ version: VERSION, ...summary, turns }, null, 2);

/** Everything: the settings and each branch, with its reasoning and attachments. */
export function asJson({ summary, turns }) {
  return { name: `${summary.title}.json`, blob: new Blob([json(summary, turns)], { type: "application/json" }) };
}

/** A list of what `asJson` writes. */
export async function allAsJson() {
  const pieces = [];
  for (const summary of library.list()) {
    const turns = (await store.loadTurns(summary.id)).sort((a, b) => a.created - b.created);
    pieces.push(pieces.length ? ",\n" : "", json(summary, turns));
  }
  return { name: "Ovenbird conversations.json", blob: new Blob(["[\n", ...pieces, "\n]\n"], { type: "application/json" }) };
}
