// The two calls that the page makes. Addresses are relative, so the page also works under a proxy's path.

/** `code` is the server's word for the failure, or "unreachable" or "cut_off" when the connection failed. */
export class ApiError extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export async function listChatModels(key) {
  const { data } = await (await call("v1/models", key)).json();
  return data.filter((model) => model.capabilities.includes("chat"));
}

/** Yields the chunks of a streamed chat completion, until it ends or `signal` aborts it. */
export async function* streamChat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  for await (const data of serverSentEvents(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message, { code: chunk.error.code });
    yield chunk;
  }
  throw new ApiError("The connection closed before the reply ended.", { code: "cut_off" });
}

async function call(path, key, options = {}) {
  if (/[^\x20-\xff]/.test(key)) throw new ApiError("No header can hold this key.", { status: 401 });
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError("The server cannot be reached. Is it still running?", { code: "unreachable" });
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const { status } = response;
  throw new ApiError(error?.message ?? `it answered with status ${status}`, { status, code: error?.code });
}

/** Ends quietly if the connection breaks: the caller notices that the last event is missing. */
async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield line.slice("data: ".length);
    }
  }
}
