// Shows a chat's turns, with their buttons, the progress of an answer, and the editor of a question.
import { answerAgain, sendEdit, speedOf } from "./asking.js";
import { copy } from "./clipboard.js";
import { button, byId, count, element, fitHeight, setText, submitOnEnter } from "./dom.js";
import { drawImages } from "./images.js";
import { RenderedText } from "./rendered_text.js";
import { modelFor } from "./server.js";
import { jumpToEnd } from "./scrolling.js";

const DROPPED = "No longer sent to the model";
const views = [];

class TurnView {
  constructor(chat, index) {
    this.chat = chat;
    this.index = index;
    this.turn = chat.turns[index];
    this.note = element("span", { className: "note" });
    this.copy = button("Copy", () => copy(this.turn.text, this.copy), "quiet");
    this.again = button("Answer again", () => this.answerAgain(), "quiet");
    this.actions = element("div", { className: "actions" });
    this.node = element("article", { className: this.turn.role });
  }

  answerAgain() {
    answerAgain(this.chat, this.turn.role === "user" ? this.index : this.index - 1);
    jumpToEnd();
    byId("scroller").focus();
  }

  draw() {
    const { chat, index, turn } = this;
    const isDropped = index < chat.nDropped;
    this.node.classList.toggle("dropped", isDropped);
    const note = turn === chat.running?.answer ? speedOf(chat.running.timings) : turn.note;
    setText(this.note, isDropped ? DROPPED : (note ?? ""));
    this.copy.hidden = !turn.text;
    this.again.hidden = Boolean(chat.running || chat.edit) || (turn.role === "user" && index < chat.turns.length - 1);
  }
}

class QuestionView extends TurnView {
  editor = null;

  constructor(chat, index) {
    super(chat, index);
    const { text, images } = this.turn;
    const list = element("ul", { className: "images" });
    drawImages(list, images);
    this.bubble = element("div", { className: "bubble" }, list, text);
    this.edit = button("Edit", () => chat.set({ edit: { index, text, images } }), "quiet");
    this.actions.append(this.note, this.copy, this.edit, this.again);
    this.node.append(this.bubble, this.actions);
  }

  openEditor() {
    const { chat } = this;
    const field = element("textarea", { ariaLabel: "Edited message" });
    field.oninput = () => chat.set({ edit: { ...chat.edit, text: field.value } });
    submitOnEnter(field);
    const cancel = button("Cancel", () => chat.set({ edit: null }));
    const buttons = element("div", { className: "row" }, cancel, element("button", { className: "primary" }, "Save and answer"));
    this.editor = element("form", { className: "editor" }, element("ul", { className: "images" }), field, buttons);
    this.editor.onsubmit = (event) => {
      event.preventDefault();
      sendEdit(chat);
      jumpToEnd();
    };
    this.node.append(this.editor);
    field.focus();
  }

  draw() {
    super.draw();
    const { chat } = this;
    const isEdited = chat.edit?.index === this.index;
    this.bubble.hidden = isEdited;
    this.actions.hidden = isEdited;
    this.edit.hidden = Boolean(chat.running || chat.edit);
    if (isEdited) {
      if (!this.editor) this.openEditor();
      const [list, field] = this.editor.children;
      drawImages(list, chat.edit.images, (images) => chat.set({ edit: { ...chat.edit, images } }));
      if (field.value !== chat.edit.text) field.value = chat.edit.text;
      fitHeight(field);
    } else if (this.editor) {
      if (this.editor.contains(document.activeElement)) this.edit.focus();
      this.editor.remove();
      this.editor = null;
    }
  }
}

function activity({ model, running: { isAccepted, progress } }) {
  if (progress) return `Reading: ${count(progress.processed)} of ${count(progress.total)} tokens`;
  if (isAccepted) return "Reading…";
  const chosen = modelFor(model);
  return chosen && chosen.status !== "loaded" ? `Loading ${chosen.id}…` : "Waiting for the server…";
}

class AnswerView extends TurnView {
  text = new RenderedText();
  thought = new Text();
  reasoning = element("details", { open: true }, element("summary", {}, "Reasoning"), element("div", {}, this.thought));
  activity = element("span");
  bar = element("progress", { ariaLabel: "Progress" });
  working = element("div", { className: "working" }, this.activity, this.bar);
  hasText = false;

  constructor(chat, index) {
    super(chat, index);
    this.actions.append(this.copy, this.again, this.note);
    this.node.append(this.working, this.reasoning, this.text.node, this.actions);
  }

  draw() {
    super.draw();
    const { chat, turn } = this;
    const isRunning = turn === chat.running?.answer;
    // A screen reader then reads the answer once, and not at every token.
    this.node.ariaBusy = String(isRunning);
    this.working.hidden = !isRunning || Boolean(turn.text || turn.reasoning);
    if (!this.working.hidden) {
      setText(this.activity, activity(chat));
      const { progress } = chat.running;
      if (progress) this.bar.value = progress.processed / progress.total;
    }
    this.reasoning.hidden = !turn.reasoning;
    if (turn.reasoning.length > this.thought.length) this.thought.appendData(turn.reasoning.slice(this.thought.length));
    if (turn.text && !this.hasText && !this.reasoning.contains(getSelection().anchorNode)) this.reasoning.open = false;
    this.hasText = Boolean(turn.text);
    this.text.update(turn.text, !isRunning);
  }
}

// A turn that was read from storage again is another object, and keeps its view if it looks the same.
function canShow(view, chat, turn) {
  if (view.chat !== chat || !turn) return false;
  const old = view.turn;
  if (old === turn) return true;
  const hasSameImages = old.images?.length === turn.images?.length && (old.images ?? []).every((url, index) => url === turn.images[index]);
  return !chat.running && old.role === turn.role && old.text === turn.text && old.reasoning === turn.reasoning && hasSameImages;
}

export function drawTurns(chat) {
  const firstStale = views.findIndex((view, index) => !canShow(view, chat, chat.turns[index]));
  if (firstStale >= 0) for (const view of views.splice(firstStale)) view.node.remove();
  for (const [index, turn] of chat.turns.entries()) {
    if (!views[index]) {
      views.push(turn.role === "user" ? new QuestionView(chat, index) : new AnswerView(chat, index));
      byId("turns").append(views[index].node);
    }
    views[index].turn = turn;
    views[index].draw();
  }
}

export function renderAgain() {
  for (const view of views) view.text?.retry();
}
