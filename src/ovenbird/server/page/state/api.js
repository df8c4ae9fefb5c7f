// The calls that the page makes. Addresses are relative, so the page also works under a proxy's path.

import { apiKey } from "./preferences.js";

/** `code` is the server's word for the failure, or "unreachable" or "cut_off" when the connection failed. */
export class ApiError extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export async function listChatModels() {
  const { data } = await (await call("v1/models")).json();
  return data.filter((model) => model.capabilities.includes("chat"));
}

/** Whether the server was started with --manage. */
export async function mayPull() {
  const { manage } = await (await call("api/version")).json();
  return manage === true;
}

/** A PDF's or a text file's content, as the parts of a message. */
export async function extract(filename, dataUrl) {
  const { content } = await (await call("extract", { filename, file_data: dataUrl })).json();
  return content;
}

export async function countTokens(model, messages) {
  const counted = await (await call("v1/chat/completions/input_tokens", { model, messages })).json();
  return counted.input_tokens;
}

/** Yields the chunks of a streamed chat completion, until it ends or `signal` aborts it. */
export async function* streamChat(request, signal) {
  const streamed = { ...request, stream: true, stream_options: { include_usage: true }, return_progress: true };
  for await (const line of lines(await call("v1/chat/completions", streamed, signal))) {
    if (line === "data: [DONE]") return;
    if (line.startsWith("data: ")) yield parseEvent(line.slice("data: ".length));
  }
  throw new ApiError("The connection closed before the reply ended.", { code: "cut_off" });
}

/** Yields a download's progress, and last its success. */
export async function* streamPull(model, signal) {
  for await (const line of lines(await call("api/pull", { model }, signal))) {
    if (!line) continue;
    const event = parseEvent(line);
    yield event;
    if (event.status === "success") return;
  }
  throw new ApiError("The connection closed before the download ended.", { code: "cut_off" });
}

async function call(path, body, signal) {
  const key = apiKey();
  if (/[^\x20-\xff]/.test(key)) throw new ApiError("No header can hold this key.", { status: 401 });
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const sent = body && { method: "POST", body: JSON.stringify(body, wellFormed) };
  const response = await fetch(path, { ...sent, headers, signal, cache: "no-store" }).catch(() => {
    throw new ApiError("The server cannot be reached. Is it still running?", { code: "unreachable" });
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw errorOf(error ?? `it answered with status ${response.status}`, response.status);
}

/** Half an emoji can be pasted, but is not valid in JSON. */
const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

/** Ollama's errors are a string, and OpenAI's an object. */
const errorOf = (error, status) => new ApiError(error.message ?? error, { status, code: error.code });

function parseEvent(text) {
  const event = JSON.parse(text);
  if (event.error) throw errorOf(event.error);
  return event;
}

/** Ends quietly if the connection breaks: the caller notices that the last event is missing. */
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const finished = (unfinished + value).split("\n");
    unfinished = finished.pop();
    yield* finished;
  }
}
