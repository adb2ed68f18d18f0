// Keeps the end of the conversation on the screen, unless the reader has scrolled up or is selecting text.
import { byId } from "./dom.js";

const NEAR_END_PIXELS = 24;
const scroller = byId("scroller");
let follows = true;
let isPressed = false;
let lastTop = 0;

const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PIXELS;

// A growing answer moves the end away too, so only a move upwards counts as the reader's.
function noteScroll() {
  if (isAtEnd()) follows = true;
  else if (scroller.scrollTop < lastTop) follows = false;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = follows;
}

function follow() {
  noteScroll();
  if (follows && !isPressed) jumpToEnd();
}

export function jumpToEnd() {
  follows = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("latest").hidden = true;
}

const observer = new ResizeObserver(follow);
observer.observe(scroller);
observer.observe(byId("turns"));
scroller.addEventListener("scroll", noteScroll);
byId("turns").addEventListener("pointerdown", () => (isPressed = true));
for (const name of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(name, () => (isPressed = false));
byId("latest").addEventListener("click", jumpToEnd);
