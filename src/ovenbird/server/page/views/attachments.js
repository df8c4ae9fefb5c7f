// How an attachment looks in a message, and the dialog that shows all of it.

import { textOf } from "../state/attachments.js";
import { counted } from "../state/basics.js";
import { byId, element, fromTemplate, setText } from "./dom.js";

const MAX_SHOWN_CHARACTERS = 200_000;
const viewer = byId("viewer");

/** With `onRemove`, it has a button for that. */
export function attachmentView(attachment, onRemove) {
  const { kind, name, parts } = attachment;
  const view = chip(name, kind);
  const [open, remove] = view.querySelectorAll("button");
  if (kind === "picture") view.querySelector(".thumb").replaceChildren(pictureOf(parts[0], name));
  open.addEventListener("click", () => show(attachment));
  remove.hidden = !onRemove;
  remove.ariaLabel = `Remove ${name}`;
  remove.addEventListener("click", () => onRemove());
  updateSize(view, attachment);
  return view;
}

/** A file that is still being read. */
export function unreadView({ name }) {
  const view = chip(name, "unread");
  view.querySelector("button").disabled = true;
  view.querySelector("small").textContent = "Reading…";
  return view;
}

/** `context` is the model's, for a warning. */
export function updateSize(view, { kind, parts, tokens }, context = Infinity) {
  const scans = kind === "document" ? parts.filter((part) => part.image_url).length : 0;
  const facts = [scans && counted(scans, "scanned page"), tokens !== undefined && counted(tokens, "token")];
  setText(view.querySelector("small"), [...facts, tokens > context && "too long"].filter(Boolean).join(" · "));
  view.classList.toggle("too-long", tokens > context);
}

function chip(name, kind) {
  const view = fromTemplate("attachment");
  view.classList.add(kind);
  view.querySelector("use").setAttribute("href", kind === "sound" ? "#icon-sound" : "#icon-file");
  view.querySelector("b").textContent = name;
  Object.assign(view.querySelector("button"), { title: name, ariaLabel: `Open ${name}` });
  return view;
}

const pictureOf = ({ image_url: { url } }, alt) => element("img", { src: url, alt, decoding: "async" });

/** What the model is given. */
function show(attachment) {
  const { name, parts } = attachment;
  const isCut = textOf(attachment).length > MAX_SHOWN_CHARACTERS;
  let room = MAX_SHOWN_CHARACTERS;
  const views = parts.map((part) => {
    if (part.image_url) return pictureOf(part, name);
    if (part.input_audio) {
      const { format, data } = part.input_audio;
      return element("audio", { controls: true, src: `data:audio/${format};base64,${data}` });
    }
    const text = part.text.slice(0, room);
    room -= text.length;
    return element("pre", {}, text);
  });
  if (isCut) views.push(element("p", {}, "The rest is too long to show here, but it is part of the message."));
  viewer.querySelector("h2").textContent = name;
  viewer.querySelector(".content").replaceChildren(...views);
  viewer.showModal();
}

viewer.addEventListener("close", () => viewer.querySelector(".content").replaceChildren());
// On a phone, a wide picture is legible only at its own size.
viewer.addEventListener("click", ({ target }) => target.matches("img") && target.classList.toggle("full-size"));
