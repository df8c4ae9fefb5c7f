// A user's file as an attachment: {id, kind, name, parts, tokens}. Its kind is "picture", "sound" or "document", and its
// parts are those of a message in OpenAI's API. A document is read once, by the server, and a scan's parts are pictures.

import { extract } from "./api.js";
import { newId } from "./basics.js";

const MAX_ATTACHMENTS = 32;
const MAX_PICTURE_MIB = 64;
const MAX_OTHER_MIB = 45; // As base64, that fits in a request.
// Every request carries all of a conversation's pictures, and models look at far fewer pixels than a camera takes.
const MAX_SIDE = 2048;
const MAX_UNCHANGED_BYTES = 1 << 20;
const UNCHANGED_TYPES = ["image/png", "image/jpeg"];

/** The capability that a model needs for each type of part. */
export const NEEDS = { image_url: "vision", input_audio: "audio" };

export const canRead = (model, { type }) => !(type in NEEDS) || model.capabilities.includes(NEEDS[type]);
export const unreadParts = (model, { parts }) => parts.filter((part) => !canRead(model, part));
export const textOf = ({ parts }) => parts.flatMap((part) => part.text ?? []).join("\n\n");

export function checkCount(count) {
  if (count > MAX_ATTACHMENTS) throw new Error(`A message can have at most ${MAX_ATTACHMENTS} attachments.`);
}

/** Throws an ApiError, or an Error whose message is for the user. */
export async function readAttachment(file) {
  const kind = kindOf(file);
  const limit = kind === "picture" ? MAX_PICTURE_MIB : MAX_OTHER_MIB;
  if (file.size > limit << 20) throw new Error(`${file.name} is over the limit of ${limit} MiB.`);
  if (!file.size) throw new Error(`${file.name} is empty.`);
  const read = { picture: readPicture, sound: readSound, document: readDocument }[kind];
  return { id: newId(), kind, name: file.name, parts: await read(file) };
}

function kindOf({ type }) {
  if (type.startsWith("image/") && type !== "image/svg+xml") return "picture";
  return type.startsWith("audio/") ? "sound" : "document";
}

async function readDocument(file) {
  return extract(file.name, await dataUrl(file));
}

async function readSound(file) {
  const url = await dataUrl(file);
  const format = file.name.match(/\.([a-z\d]{1,8})$/i)?.[1].toLowerCase() ?? "wav";
  return [{ type: "input_audio", input_audio: { data: url.slice(url.indexOf(";base64,") + 8), format } }];
}

async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read. Try a PNG or a JPEG.`);
  });
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const isFine = scale === 1 && file.size <= MAX_UNCHANGED_BYTES && UNCHANGED_TYPES.includes(file.type);
  const url = await dataUrl(isFine ? file : await asJpeg(bitmap, scale));
  bitmap.close();
  return [{ type: "image_url", image_url: { url } }];
}

function asJpeg(bitmap, scale) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = new OffscreenCanvas(width, height);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG would make what is transparent black
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
