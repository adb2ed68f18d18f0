import { attach, listenForImages, offerImages, takeImages, thumbnail } from "./images.js";
import { element, markdown } from "./markdown.js";

const STATUS_EVERY = 2000;
const byId = (id) => document.getElementById(id), count = (number) => Math.round(number).toLocaleString("en");
let messages = [], running = null;

function complain(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

async function call(path, options = {}) {
  const key = byId("key").value.trim(), headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers: { ...headers, "Content-Type": "application/json" } });
  if (response.status === 401) byId("needs-key").hidden = false;
  if (!response.ok) throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  return response;
}

let refusedKey = null;  // asking again with it would only fill the server's log
async function showStatus() {
  if (document.hidden || refusedKey === byId("key").value) return;
  try {
    const props = await (await call("props")).json(), { pages, type_k, type_v, ram_bytes } = props.cache;
    const all = pages.active + pages.cached + pages.free || 1, share = (part) => `${count((100 * part) / all)}%`;
    byId("model").textContent = `${props.model_alias}\n${props.device}`;
    offerImages(props.modalities.vision);
    byId("used").value = 1 - pages.free / all;
    byId("cache").textContent = `${count(props.default_generation_settings.n_ctx)} tokens, ${type_k}/${type_v}
${share(pages.active)} in use, ${share(pages.cached)} kept for reuse
${count(ram_bytes / 2 ** 20)} MiB in host memory`;
  } catch (error) {
    if (error.status === 401) refusedKey = byId("key").value;
    byId("cache").textContent = error.status === 401 ? "Enter the API key below" : "The server does not answer";
  }
}

function showSpeed({ timings, prompt_progress: progress }) {
  if (progress) byId("speed").textContent = `Reading: ${count(progress.processed)} of ${count(progress.total)} tokens`;
  if (timings) byId("speed").textContent = `Prompt: ${count(timings.prompt_n)} new tokens at ${count(timings.prompt_per_second)}/s, ${count(timings.cache_n)} cached
Answer: ${count(timings.predicted_n)} tokens at ${timings.predicted_per_second.toFixed(1)}/s`;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

// Returns a function that draws the answer, at most once a frame.
function addAnswer(answer) {
  const thought = element("div"), reasoning = element("details", element("summary", "Reasoning"), thought), text = element("div");
  const turns = byId("turns"), article = Object.assign(element("article", reasoning, text), { className: "assistant" });
  let waiting = false;
  Object.assign(reasoning, { hidden: true, open: true });
  turns.append(article);
  const draw = () => {
    const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 80;
    if (answer.content && !text.hasChildNodes()) reasoning.open = false;
    reasoning.hidden = !answer.reasoning_content;
    thought.textContent = answer.reasoning_content;
    text.replaceChildren(...markdown(answer.content));
    if (follows) turns.scrollTop = turns.scrollHeight;
    waiting = false;
  };
  return [article, () => (waiting ||= Boolean(requestAnimationFrame(draw)))];
}

async function ask(text, images) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const question = { role: "user", content: images.length ? parts : text }, answer = { role: "assistant", content: "", reasoning_content: "" };
  const asked = Object.assign(element("article", ...images.map(thumbnail), text), { className: "user" }), history = messages;
  const system = byId("system").value.trim() ? [{ role: "system", content: byId("system").value }] : [];
  byId("turns").append(asked);
  asked.scrollIntoView();
  const [article, draw] = addAnswer(answer);
  const body = { messages: [...system, ...history, question], stream: true, return_progress: true, timings_per_token: true };
  try {
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: running.signal }))) {
      if (event.error) throw new Error(event.error.message);
      for (const key of ["content", "reasoning_content"]) answer[key] += event.choices[0].delta[key] ?? "";
      if (event.choices[0].finish_reason === "length") complain("The answer was cut short by a limit of tokens.");
      showSpeed(event);
      draw();
    }
  } catch (error) {
    if (error.name !== "AbortError") complain(error.message);
  }
  if (answer.content || answer.reasoning_content) return history.push(question, answer);
  asked.remove();
  article.remove();
  byId("message").value ||= text;
  if (history === messages) images.forEach(attach);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  const text = byId("message").value, images = takeImages();
  if (!text.trim() && !images.length) return;
  byId("message").value = "";
  complain("");
  setRunning(new AbortController());
  await ask(text, images);
  setRunning(null);
  showStatus();
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
  complain("");
});
byId("key").addEventListener("change", showStatus);
listenForImages(complain);
setInterval(showStatus, STATUS_EVERY);
showStatus();
