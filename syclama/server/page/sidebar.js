// Shows the list of conversations. On a narrow screen, the sidebar opens over the page.
import { listChats } from "./chats.js";
import { button, byId, element } from "./dom.js";

const narrow = matchMedia("(max-width: 48rem)");
let drawn = "";

export function showSidebar(isOpen) {
  const wasOpen = document.body.classList.contains("has-menu");
  document.body.classList.toggle("has-menu", isOpen);
  document.querySelector("main").inert = isOpen;
  byId("menu").ariaExpanded = String(isOpen);
  if (isOpen) byId("sidebar").querySelector("a")?.focus();
  else if (wasOpen) byId("menu").focus();
}

export function drawList(current, onDelete) {
  const summaries = listChats();
  const state = JSON.stringify([current.id, summaries.map(({ id, title }) => [id, title])]);
  if (state === drawn) return;
  drawn = state;
  const items = summaries.map(({ id, title }) => {
    const link = element("a", { href: `#${id}`, title, onclick: () => showSidebar(false) }, title);
    if (id === current.id) link.ariaCurrent = "page";
    const remove = Object.assign(button("×", () => onDelete(id), "quiet"), { ariaLabel: `Delete ${title}`, title: "Delete" });
    return element("li", {}, link, remove);
  });
  const focused = byId("chats").querySelector("a:focus")?.hash;
  byId("chats").replaceChildren(...items);
  items.find((item) => item.firstChild.hash === focused)?.firstChild.focus();
}

byId("menu").addEventListener("click", () => showSidebar(true));
byId("backdrop").addEventListener("click", () => showSidebar(false));
narrow.addEventListener("change", () => showSidebar(false));
addEventListener("keydown", ({ key }) => key === "Escape" && showSidebar(false));
