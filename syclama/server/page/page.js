// Connects the page's controls to the open chat, which the address names after its "#", and draws what has changed.
import { sendDraft } from "./asking.js";
import { Chat, chats, deleteChat, hasUnsaved, listChats, loadChats, openChat, saveAgain, savePartialAnswers } from "./chats.js";
import { byId, fitHeight, showMessage, submitOnEnter } from "./dom.js";
import { drawImages, listenForImages } from "./images.js";
import { jumpToEnd } from "./scrolling.js";
import { refresh, server } from "./server.js";
import { drawServer, listenForKey } from "./server_view.js";
import { drawList, showSidebar } from "./sidebar.js";
import { drawTurns, renderAgain } from "./turns_view.js";

const REFRESH_EVERY_MS = 2000;
const SAVE_AGAIN = { label: "Save again", action: saveAgain };
const STORAGE_FULL = { text: "The browser's storage is full, so your latest changes are not saved. Delete a conversation to make room.", ...SAVE_AGAIN };
const STORAGE_OFF = { text: "The browser does not let this page save conversations. They last until you close it.", ...SAVE_AGAIN };
const message = byId("message");

// Enter must not submit the form, and so reload the page, while the chats are being read.
byId("ask").addEventListener("submit", (event) => event.preventDefault());
await loadChats();
let chat = (await openChat(location.hash.slice(1))) ?? chatLike(await openChat(listChats()[0]?.id));
let notice = null;
let isDrawDue = false;
let wasReachable = true;

function drawFields() {
  if (byId("system").value !== chat.system) byId("system").value = chat.system;
  if (message.value === chat.draft) return;
  message.value = chat.draft;
  fitHeight(message);
}

function draw() {
  isDrawDue = false;
  drawTurns(chat);
  drawList(chat, remove);
  drawServer(chat);
  drawImages(byId("images"), chat.images, (images) => chat.set({ images }));
  drawFields();
  // Send keeps its place, so that a double click cannot hit Stop.
  byId("send").ariaDisabled = String(Boolean(chat.running));
  if (!chat.running && document.activeElement === byId("stop")) message.focus();
  byId("stop").hidden = !chat.running;
  showMessage(byId("notice"), notice);
  showMessage(byId("problem"), chat.problem);
  showMessage(byId("storage"), chats.storageError && (chats.storageError.name === "QuotaExceededError" ? STORAGE_FULL : STORAGE_OFF));
  const title = chat.turns.length ? `${chat.summary.title} · syclama` : "syclama";
  if (document.title !== title) document.title = title;
}

// The fields are drawn at once, since a keystroke in a stale one would overwrite the chat's text.
function drawSoon() {
  drawFields();
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
}

function show(next) {
  chat = next;
  if (location.hash !== `#${chat.id}`) history.pushState(null, "", `#${chat.id}`);
  draw();
  jumpToEnd();
  refresh(chat.model);
}

function chatLike(other) {
  return new Chat({ system: other?.system ?? "", model: other?.model ?? "" });
}

async function remove(id) {
  const deleted = await openChat(id);
  if (deleted === chat) show(chatLike(chat));
  await deleteChat(deleted);
  const undo = () => {
    notice = null;
    deleted.save();
    show(deleted);
  };
  notice = { text: `Deleted “${deleted.summary.title}”.`, label: "Undo", action: undo };
  showSidebar(false);
  draw();
  byId("notice").querySelector("button").focus();
}

async function keepRefreshing() {
  if (!document.hidden) await refresh(chat.model);
  setTimeout(keepRefreshing, REFRESH_EVERY_MS);
}

function complain(text) {
  chat.problem = text ? { text } : null;
  draw();
}

chats.addEventListener("change", drawSoon);
chats.addEventListener("fork", ({ detail: forked }) => {
  if (forked !== chat) return;
  history.replaceState(null, "", `#${chat.id}`);
  notice = { text: "Another tab changed this conversation too. Both versions are in the list." };
});
server.addEventListener("change", () => {
  if (!server.error && !wasReachable) renderAgain();
  if (!server.error && chat.problem?.status === 401) chat.problem = null;
  wasReachable = !server.error;
  drawSoon();
});
addEventListener("hashchange", async () => {
  const id = location.hash.slice(1);
  const next = (await openChat(id)) ?? chatLike(chat);
  if (id !== location.hash.slice(1)) return;
  history.replaceState(null, "", `#${next.id}`);
  show(next);
});
addEventListener("beforeunload", (event) => {
  savePartialAnswers();
  if (hasUnsaved()) event.preventDefault();
});
// A phone closes a hidden page without another event.
document.addEventListener("visibilitychange", () => (document.hidden ? savePartialAnswers() : refresh(chat.model)));

byId("ask").addEventListener("submit", () => {
  if (chat.running) return;
  notice = null;
  sendDraft(chat);
  draw();
  jumpToEnd();
});
message.addEventListener("input", () => {
  chat.set({ draft: message.value });
  fitHeight(message);
});
byId("system").addEventListener("input", ({ target }) => chat.set({ system: target.value }));
byId("model").addEventListener("change", ({ target }) => {
  chat.model = target.value;
  if (chat.updated) chat.save("model");
  draw();
  refresh(chat.model);
});
byId("stop").addEventListener("click", () => chat.running?.controller.abort());
byId("new").addEventListener("click", () => {
  if (chat.updated) show(chatLike(chat));
  message.focus();
});
submitOnEnter(message);
listenForKey(() => refresh(chat.model));
listenForImages((url) => chat.set({ images: [...chat.images, url] }), complain);

// Something may have been typed while the page was loading.
if (message.value) chat.set({ draft: chat.draft + message.value });
history.replaceState(null, "", `#${chat.id}`);
show(chat);
setTimeout(keepRefreshing, REFRESH_EVERY_MS);
