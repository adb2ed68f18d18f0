// Gets a chat's next answer from the server, and decides what becomes of the question when there is none.
import { call, events } from "./api.js";
import { Chat, changed, deleteChat } from "./chats.js";
import { count } from "./dom.js";
import { forgetRefusal, modelFor, refresh, server } from "./server.js";

const SAVE_EVERY_MS = 2000;
const DROP_LABEL = "Drop the oldest turns";

// Many templates want the roles to alternate, so questions that got no answer join the next one.
function messagesOf(chat) {
  const joined = [];
  for (const { role, text, images = [], reasoning } of chat.turns.slice(chat.nDropped)) {
    const last = joined.at(-1);
    if (role === "assistant" && !text) continue;
    if (last?.role === role) Object.assign(last, { text: `${last.text}\n\n${text}`, images: [...last.images, ...images] });
    else joined.push({ role, text, images, reasoning });
  }
  const messages = joined.map(({ role, text, images, reasoning }) => {
    const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
    return { role, content: images.length ? parts : text, reasoning_content: reasoning || undefined };
  });
  return chat.system.trim() ? [{ role: "system", content: chat.system }, ...messages] : messages;
}

// Returns where the turns start once the older half of the questions is dropped, or 0 if only one question is left.
function laterStart({ turns, nDropped }) {
  const questions = [...turns.keys()].filter((index) => index >= nDropped && turns[index].role === "user");
  return questions.length > 1 ? questions[Math.floor(questions.length / 2)] : 0;
}

async function stream(chat, running) {
  const { answer, controller } = running;
  if (!server.models.length) {
    forgetRefusal();
    await refresh(chat.model);
  }
  const model = modelFor(chat.model)?.id;
  if (model && model !== chat.model) chat.set({ model });
  const body = { model, messages: messagesOf(chat), stream: true, return_progress: true, timings_per_token: true };
  const response = await call("v1/chat/completions", body, controller.signal);
  running.isAccepted = true;
  changed();
  let savedAt = 0;
  for await (const event of events(response)) {
    const [choice] = event.choices;
    answer.text += choice?.delta.content ?? "";
    answer.reasoning += choice?.delta.reasoning_content ?? "";
    running.finish = choice?.finish_reason ?? running.finish;
    running.progress = event.prompt_progress ?? running.progress;
    running.timings = event.timings ?? running.timings;
    if ((answer.text || answer.reasoning) && Date.now() - savedAt > SAVE_EVERY_MS) {
      savedAt = Date.now();
      chat.save("partial");
    }
    changed();
  }
}

// Streams an answer, and returns the error that ended it, if any. With `mayDrop`, turns are dropped until the rest fits.
async function streamUntilItFits(chat, running, mayDrop) {
  while (true) {
    try {
      return await stream(chat, running);
    } catch (error) {
      if (running.controller.signal.aborted) return;
      if (!mayDrop || error.code !== "context_length_exceeded" || !laterStart(chat)) return error;
      chat.nDropped = laterStart(chat);
    }
  }
}

export function speedOf(timings) {
  if (!timings?.predicted_n) return "";
  const prompt = `${count(timings.prompt_n)} new at ${count(timings.prompt_per_second)}/s, ${count(timings.cache_n)} cached`;
  return `${count(timings.predicted_n)} tokens at ${timings.predicted_per_second.toFixed(1)}/s · prompt: ${prompt}`;
}

function problemOfRefusal(chat, error, retry) {
  if (error.code !== "context_length_exceeded") {
    return { text: error.message, status: error.status, label: "Try again", action: () => retry(false) };
  }
  if (!laterStart(chat)) return { text: "This message is too long for the model's context. Shorten it, or start the server with a larger -c." };
  const text = "The conversation no longer fits the model's context. The oldest turns can stay here without being sent.";
  return { text, label: DROP_LABEL, action: () => retry(true) };
}

function problemOfAnswer(chat, { answer, finish, timings }, error) {
  const index = chat.turns.findLastIndex(({ role }) => role === "user");
  const again = { label: "Try again", action: () => answerAgain(chat, index) };
  if (error) return { text: error.message, ...again };
  if (finish !== "length") return answer.text.trim() ? null : { text: "The model gave an empty answer.", ...again };
  const nUsed = timings ? timings.cache_n + timings.prompt_n + timings.predicted_n : 0;
  if (!(nUsed >= modelFor(chat.model)?.nCtx)) return { text: "The answer was cut short by the server's limit of tokens." };
  const text = "The answer was cut short because the model's context is full.";
  const start = laterStart(chat);
  if (!start) return { text };
  const action = () => {
    chat.nDropped = start;
    answerAgain(chat, index, true);
  };
  return { text, label: DROP_LABEL, action };
}

// Makes `turns`, which end in a question, the chat's turns, and answers it. If the server gives nothing but an error,
// the chat is put back as it was, and `giveBack` returns the question to where it was typed.
async function run(chat, turns, { mayDrop, giveBack, retry, onStored }) {
  const before = { turns: chat.turns, nDropped: chat.nDropped };
  const answer = { role: "assistant", text: "", reasoning: "", note: "" };
  const running = { answer, controller: new AbortController() };
  let onEnded;
  running.ended = new Promise((resolve) => (onEnded = resolve));
  // Questions that this replaces were typed too, so they stay in the list.
  const losesQuestions = chat.turns.some((turn, index) => turn.role === "user" && turn !== turns[index]);
  const earlier = losesQuestions ? new Chat({ ...before, system: chat.system, model: chat.model, titlePrefix: "Earlier: " }) : null;
  earlier?.save();
  Object.assign(chat, { turns: [...turns, answer], nDropped: Math.min(chat.nDropped, turns.length - 1), running, problem: null });
  const storing = chat.save("history").then(onStored);

  const error = await streamUntilItFits(chat, running, mayDrop);
  await storing;
  const isStopped = running.controller.signal.aborted;
  const isEmpty = !answer.text && !answer.reasoning;
  if (error && isEmpty) {
    chat.problem = problemOfRefusal(chat, error, retry);
    Object.assign(chat, before);
    giveBack?.();
    if (earlier) deleteChat(earlier);
  } else {
    answer.note = [isStopped && "Stopped", error && "Unfinished", speedOf(running.timings)].filter(Boolean).join(" · ");
    if (!isStopped) chat.problem = problemOfAnswer(chat, running, error);
    // An answer is not given up for an empty one.
    const isSameQuestion = !earlier && before.turns.length > turns.length;
    if (isEmpty && isSameQuestion) Object.assign(chat, before);
  }
  chat.running = null;
  await chat.save("history");
  onEnded();
  refresh(chat.model);
}

export function sendDraft(chat, mayDrop = false) {
  if (chat.running || !(chat.draft.trim() || chat.images.length)) return;
  const question = { role: "user", text: chat.draft, images: chat.images };
  Object.assign(chat, { draft: "", images: [] });
  run(chat, [...chat.turns, question], {
    mayDrop,
    // The stored draft is emptied only once the question is stored.
    onStored: () => chat.unsaved.has("history") || chat.save("draft", "images"),
    giveBack: () => {
      const draft = [question.text, chat.draft].filter(Boolean).join("\n\n");
      chat.set({ draft, images: [...question.images, ...chat.images] });
    },
    retry: (drops) => sendDraft(chat, drops),
  });
}

export function sendEdit(chat, mayDrop = false) {
  const { edit } = chat;
  if (chat.running || !edit || !(edit.text.trim() || edit.images.length)) return;
  chat.edit = null;
  run(chat, [...chat.turns.slice(0, edit.index), { role: "user", text: edit.text, images: edit.images }], {
    mayDrop,
    onStored: () => chat.unsaved.has("history") || chat.save("edit"),
    giveBack: () => chat.set({ edit }),
    retry: (drops) => sendEdit(chat, drops),
  });
}

// Answers the question at `index` again.
export function answerAgain(chat, index, mayDrop = false) {
  if (chat.running || chat.edit) return;
  run(chat, chat.turns.slice(0, index + 1), { mayDrop, retry: (drops) => answerAgain(chat, index, drops) });
}
