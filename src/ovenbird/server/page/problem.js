// The notice above the message box: what went wrong in plain words, and at most one way out.

import { ApiError } from "./api.js";
import { byId } from "./dom.js";

const notice = byId("problem");
const button = notice.querySelector("button");

/** `offer` is {label, run}. */
export function showProblem(text, offer) {
  notice.querySelector("p").textContent = text;
  notice.hidden = false;
  button.hidden = !offer;
  button.textContent = offer?.label ?? "";
  button.onclick = offer?.run;
}

export function clearProblem() {
  notice.hidden = true;
}

export function explain(error) {
  if (!(error instanceof ApiError)) return `Something went wrong in this page: ${error.message}`;
  if (error.code === "unreachable" || error.code === "cut_off") return error.message;
  if (error.code === "model_not_found") return "The server no longer has this model. Choose another one above.";
  if (error.status === 401) return "The server needs a valid API key.";
  if (error.status === 413) return "This conversation is too large to send. Try fewer images, or a new chat.";
  if (error.status === 429) return "The server is busy with other requests.";
  const cause = error.message.replace(/^(messages\S*|model): /, ""); // the request's field means nothing to a reader
  return `The server could not answer: ${cause.replace(/\.$/, "")}.`;
}
