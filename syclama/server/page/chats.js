// The conversations that this tab has opened, which it keeps in step with the browser's storage and with other tabs.
import * as database from "./database.js";

// These fields of a chat are stored as they are. Its turns are stored as "history", and an unfinished answer as "partial".
const FIELDS = ["draft", "images", "system", "model", "edit"];
const PARTS = [...FIELDS, "history"];
const otherTabs = new BroadcastChannel("syclama");
const opened = new Map();

// It sends "change" when a chat or the list has changed, and "fork" when a chat has moved to a new id.
export const chats = Object.assign(new EventTarget(), { summaries: [], storageError: null });
export const changed = () => chats.dispatchEvent(new Event("change"));

// Browsers have no crypto.randomUUID over plain HTTP.
const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((word) => word.toString(36)).join("");

export class Chat {
  id = newId();
  // A turn has a `role` and a `text`. A question has `images` too, and an answer has `reasoning` and a `note`.
  turns = [];
  // This many of the first turns are no longer sent to the model.
  nDropped = 0;
  draft = "";
  images = [];
  system = "";
  model = "";
  // The `index`, `text` and `images` of a question that is being edited.
  edit = null;
  titlePrefix = "";
  updated = 0;
  isDeleted = false;
  running = null;
  problem = null;
  unsaved = new Set();
  #revision = "";
  #isStored = false;
  #historyWrites = Promise.resolve();

  constructor(fields) {
    Object.assign(this, fields);
    opened.set(this.id, this);
  }

  get summary() {
    const text = (this.turns[0]?.text ?? this.draft).trim().slice(0, 80).replace(/\s+/g, " ");
    const title = text || ((this.turns[0] ?? this).images.length ? "Image" : "Empty chat");
    return { id: this.id, title: this.titlePrefix + title, titlePrefix: this.titlePrefix, updated: this.updated };
  }

  // Changes fields, and stores them.
  set(fields) {
    Object.assign(this, fields);
    return this.save(...Object.keys(fields));
  }

  async save(...names) {
    if (!this.#isStored) names = [...new Set([...names, ...PARTS])];
    if (!this.updated || names.includes("history")) this.updated = Date.now();
    this.#isStored = true;
    this.isDeleted = false;
    changed();
    await Promise.all(names.map((name) => this.#write(name)));
  }

  async #write(name) {
    try {
      if (name === "history") {
        this.#historyWrites = this.#historyWrites.catch(() => {}).then(() => this.#writeHistory());
        await this.#historyWrites;
      } else {
        // An unfinished answer names the revision that it continues, which may still be on its way.
        if (name === "partial") await this.#historyWrites.catch(() => {});
        const value = name === "partial" ? { revision: this.#revision, turn: this.running?.answer } : this[name];
        await database.writePart(this.summary, name, value);
      }
      otherTabs.postMessage({ id: this.id, name });
      this.unsaved.delete(name);
      if (name === "history") this.unsaved.delete("partial");
      if (!hasUnsaved()) chats.storageError = null;
    } catch (error) {
      this.unsaved.add(name);
      chats.storageError = error ?? new Error();
    }
    changed();
  }

  async #writeHistory() {
    const turns = this.turns.filter((turn) => turn !== this.running?.answer);
    const history = { revision: newId(), turns, nDropped: this.nDropped };
    // If another tab has added to this chat meanwhile, both versions are kept.
    while (!(await database.writeHistory(this.summary, history, this.#revision))) {
      opened.delete(this.id);
      this.id = newId();
      opened.set(this.id, this);
      chats.dispatchEvent(new CustomEvent("fork", { detail: this }));
      this.save(...FIELDS);
      readList();
    }
    this.#revision = history.revision;
  }

  async read(name) {
    if (FIELDS.includes(name)) {
      const before = this[name];
      const value = await database.readPart(this.id, name);
      if (value !== undefined && this[name] === before && !this.unsaved.has(name)) this[name] = value;
      return;
    }
    const writes = this.#historyWrites;
    await writes.catch(() => {});
    const [history, partial] = await Promise.all(["history", "partial"].map((part) => database.readPart(this.id, part)));
    if (!history || this.running || this.unsaved.has("history") || writes !== this.#historyWrites) return;
    this.#revision = history.revision;
    this.#isStored = true;
    this.nDropped = history.nDropped;
    this.turns = history.turns;
    if (partial?.turn && partial.revision === history.revision) this.turns.push({ ...partial.turn, note: "Unfinished" });
  }

  // What is stored of a deleted chat may be purged, so its next change writes all of it.
  markDeleted() {
    this.isDeleted = true;
    this.#isStored = false;
  }
}

export const hasUnsaved = () => [...opened.values()].some((chat) => chat.unsaved.size && !chat.isDeleted);

export function saveAgain() {
  for (const chat of opened.values()) if (chat.unsaved.size && !chat.isDeleted) chat.save(...chat.unsaved);
}

export function savePartialAnswers() {
  for (const chat of opened.values()) if (chat.running?.answer.text && !chat.isDeleted) chat.save("partial");
}

function reportFailure(error) {
  chats.storageError = error ?? new Error();
}

async function readList() {
  await database.readSummaries().then((summaries) => (chats.summaries = summaries), reportFailure);
  changed();
}

// Returns the summaries, newest first. A chat that could not be stored is listed too.
export function listChats() {
  const summaries = new Map(chats.summaries.map((summary) => [summary.id, summary]));
  for (const chat of opened.values()) {
    if (chat.updated) summaries.set(chat.id, { ...chat.summary, deleted: chat.isDeleted });
  }
  return [...summaries.values()].filter(({ deleted }) => !deleted).sort((a, b) => b.updated - a.updated);
}

// Returns the chat with that id, or null.
export async function openChat(id) {
  if (opened.has(id)) return opened.get(id);
  const summary = chats.summaries.find((each) => each.id === id);
  if (!summary) return null;
  const chat = new Chat({ id, titlePrefix: summary.titlePrefix });
  await Promise.all(PARTS.map((name) => chat.read(name))).catch(reportFailure);
  chat.updated = summary.updated;
  if (summary.deleted) chat.markDeleted();
  return chat;
}

export async function deleteChat(chat) {
  chat.running?.controller.abort();
  await chat.running?.ended;
  chat.markDeleted();
  changed();
  await database.markDeleted(chat.id, Date.now()).catch(reportFailure);
  otherTabs.postMessage({ id: chat.id, name: "deleted" });
  saveAgain();
}

otherTabs.onmessage = async ({ data: { id, name } }) => {
  const chat = opened.get(id);
  if (chat && name === "deleted") chat.markDeleted();
  else if (chat) {
    chat.isDeleted = false;
    await chat.read(name).catch(reportFailure);
  }
  readList();
};

export async function loadChats() {
  await database.purgeDeleted().catch(reportFailure);
  await readList();
}
