// The conversation's scrolling. It follows the end, until the reader scrolls up.

import { byId } from "./dom.js";

const NEAR_THE_END = 40; // pixels
const scroller = byId("scroller");
const button = byId("to-end");

let isFollowing = true;
let lastTop = 0;
let held; // a view that stays at the top while the turns around it get their true heights

function setFollowing(value) {
  isFollowing = value;
  if (value) held = undefined;
  button.hidden = value;
}

export function followEnd() {
  setFollowing(true);
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

export function reveal(view, block) {
  setFollowing(false);
  view.scrollIntoView({ block });
  lastTop = scroller.scrollTop;
  button.hidden = distanceToEnd() < NEAR_THE_END;
}

export function hold(view) {
  reveal(view, "start");
  held = view;
}

/** Calls `addEarlier` once, when the reader is near the top, and keeps their place. Returns a function that cancels it. */
export function whenNearTop(addEarlier) {
  const watcher = new IntersectionObserver((entries) => {
    if (!entries.at(-1).isIntersecting) return;
    watcher.disconnect();
    const first = byId("turns").firstElementChild;
    const { top } = first.getBoundingClientRect();
    addEarlier();
    scroller.scrollTop += first.getBoundingClientRect().top - top;
  }, { root: scroller, rootMargin: "200% 0px" });
  watcher.observe(byId("earlier"));
  return () => watcher.disconnect();
}

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

scroller.addEventListener("scroll", () => {
  if (scroller.scrollTop < lastTop && distanceToEnd() > 2) setFollowing(false);
  else if (!held && scroller.scrollTop !== lastTop && distanceToEnd() < NEAR_THE_END) setFollowing(true);
  lastTop = scroller.scrollTop;
});

const observer = new ResizeObserver(() => (held ? hold(held) : isFollowing && followEnd()));
observer.observe(scroller);
observer.observe(byId("turns"));
button.addEventListener("click", followEnd);
for (const type of ["wheel", "pointerdown", "keydown"]) addEventListener(type, () => (held = undefined), { passive: true });
