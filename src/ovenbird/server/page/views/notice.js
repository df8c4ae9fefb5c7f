// Saying what went wrong, with the ways on: in a box of its own, or in the notice above the message box.

import { byId, element, setText } from "./dom.js";

const notice = byId("notice");

/** Each offer is {label, run}. Buttons with the same labels stay, so that none vanishes under a finger. */
export function fillProblem(view, text, offers = []) {
  const place = view.querySelector(".offers");
  view.hidden = !text;
  setText(view.querySelector("p"), text ?? "");
  if (place.textContent !== offers.map(({ label }) => label).join("")) {
    place.replaceChildren(...offers.map(({ label }) => element("button", { className: "outlined" }, label)));
  }
  for (const [index, { run }] of offers.entries()) place.children[index].onclick = () => run();
}

export function showNotice(text, { offers, isCalm = false } = {}) {
  notice.classList.toggle("calm", isCalm);
  fillProblem(notice, text, offers);
}

export const clearNotice = () => fillProblem(notice);

notice.querySelector(".icon").addEventListener("click", clearNotice);
