// The conversation's scrolling. It follows the end, until the reader scrolls up.

import { byId } from "./dom.js";

const NEAR_THE_END = 40; // pixels
const scroller = byId("scroller");
const button = byId("to-end");

let isFollowing = true;
let lastTop = 0;

function setFollowing(value) {
  isFollowing = value;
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

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

scroller.addEventListener("scroll", () => {
  if (scroller.scrollTop < lastTop && distanceToEnd() > 2) setFollowing(false);
  else if (scroller.scrollTop !== lastTop && distanceToEnd() < NEAR_THE_END) setFollowing(true);
  lastTop = scroller.scrollTop;
});

const observer = new ResizeObserver(() => isFollowing && followEnd());
observer.observe(scroller);
observer.observe(byId("turns"));
button.addEventListener("click", followEnd);
