// How to get a model: the command to copy or, if the server allows it, a form that downloads one.

import { causeOf } from "../state/failures.js";
import * as models from "../state/models.js";
import * as pull from "../state/pull.js";
import { fromTemplate, onAction, setText } from "./dom.js";

const mebibytes = (bytes) => Math.round(bytes / 2 ** 20).toLocaleString("en");

function progressText({ status, completed, total }) {
  if (status === "downloading") return `${mebibytes(completed)} of ${mebibytes(total)} MiB`;
  return status.charAt(0).toUpperCase() + status.slice(1);
}

export function gettingView() {
  const view = fromTemplate("getting");
  const form = view.querySelector("form");
  const bar = view.querySelector("progress");

  function draw() {
    const download = pull.current();
    const isRunning = Boolean(download && !download.error);
    view.querySelector(".by-command").hidden = models.canPull();
    form.hidden = !models.canPull();
    form.querySelector("fieldset").disabled = isRunning;
    view.querySelector(".running").hidden = !isRunning;
    setText(view.querySelector(".error"), download?.error ? `The download failed: ${causeOf(download.error)}.` : "");
    if (!isRunning) return;
    form.elements.model.value = download.name;
    setText(view.querySelector(".running span"), progressText(download));
    if (download.completed < download.total) bar.value = download.completed / download.total;
    else bar.removeAttribute("value");
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    pull.start(form.elements.model.value.trim());
  });
  onAction(view, { cancel: pull.cancel });
  models.changed.listen(draw);
  pull.changed.listen(draw);
  draw();
  return view;
}
