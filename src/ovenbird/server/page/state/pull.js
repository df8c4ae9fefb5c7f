// Downloading a model, on a server that was started with --manage.

import { streamPull } from "./api.js";
import { Signal } from "./basics.js";
import * as models from "./models.js";

export const changed = new Signal();
/** Gets the name under which the model is served. */
export const succeeded = new Signal();

let download = null;
let controller;

/** {name, status, completed, total} while one runs, {name, error} after one has failed, and otherwise null. */
export const current = () => download;
export const cancel = () => controller.abort();

function set(state) {
  download = state;
  changed.emit();
}

export async function start(name) {
  controller = new AbortController();
  const files = new Map();
  const sum = (field) => [...files.values()].reduce((bytes, file) => bytes + (file[field] ?? 0), 0);
  set({ name, status: "starting", completed: 0, total: 0 });
  try {
    let served;
    for await (const event of streamPull(name, controller.signal)) {
      if (event.digest) files.set(event.digest, event);
      served = event.model ?? name;
      set({ name, status: event.digest ? "downloading" : event.status, completed: sum("completed"), total: sum("total") });
    }
    await models.refresh();
    set(null);
    succeeded.emit(served);
  } catch (error) {
    set(controller.signal.aborted ? null : { name, error });
  }
}
