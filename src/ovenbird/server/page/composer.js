// The message box, with its images. Each conversation has its own unsent message.

import { byId, fromTemplate, isTouchScreen } from "./dom.js";
import * as drafts from "./drafts.js";
import { imageView, readImage } from "./images.js";
import { clearProblem, showProblem } from "./problem.js";
import * as store from "./store.js";

const MAX_IMAGES = 8;
const form = byId("composer");
const box = byId("draft");
const picker = byId("picker");

let draftName;
let images = [];
let reading = Promise.resolve(); // Images are read in order, and a message waits for its own.

export const focus = () => box.focus({ preventScroll: true });

/** Shows the unsent message that is stored under `name`. */
export function open(name) {
  draftName = name;
  box.value = drafts.load(name) ?? "";
  reading = reading.then(async () => showImages(await store.loadAttachments(name)));
}

export function setBusy(isBusy) {
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

/** `send` gets {content, images}, and `stop` nothing. */
export function listen({ send, stop }) {
  // The two buttons take each other's place, so the second half of a double click would land on the other.
  byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  byId("stop").addEventListener("click", (event) => event.detail > 1 || stop());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await reading;
    if (byId("send").hidden || (!box.value.trim() && !images.length)) return;
    const message = { content: box.value, images };
    box.value = "";
    drafts.remove(draftName);
    saveImages(draftName, []);
    send(message);
  });
}

function showImages(shown) {
  images = shown;
  const views = images.map((image) => {
    const view = fromTemplate("attachment");
    const button = view.querySelector("button");
    view.prepend(imageView(image));
    button.ariaLabel = `Remove ${image.name}`;
    button.addEventListener("click", () => {
      saveImages(draftName, images.filter((other) => other !== image));
      focus();
    });
    return view;
  });
  byId("attachments").replaceChildren(...views);
}

function saveImages(name, changed) {
  showImages(changed);
  store.saveAttachments(name, changed);
}

function attach(files) {
  const name = draftName;
  clearProblem();
  for (const file of files) {
    reading = reading
      .then(async () => {
        if (images.length >= MAX_IMAGES) throw new Error(`A message can have at most ${MAX_IMAGES} images.`);
        const image = await readImage(file);
        saveImages(name, [...images, image]);
      })
      .catch((error) => showProblem(error.message));
  }
  focus();
}

box.addEventListener("input", () => (box.value ? drafts.save(draftName, box.value) : drafts.remove(draftName)));
box.addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter stays a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchScreen()) return;
  event.preventDefault();
  form.requestSubmit();
});

byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach(picker.files);
  picker.value = "";
});

box.addEventListener("paste", (event) => {
  // Office programs copy a picture of the selection along with its text, and the text is what the user means.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach(files);
});

addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  form.classList.add("drop-target");
});
addEventListener("dragleave", () => form.classList.remove("drop-target"));
addEventListener("drop", (event) => {
  form.classList.remove("drop-target");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
