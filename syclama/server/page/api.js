// Requests to the server, with the API key. Every failure becomes an error in plain words.
const KEY_ITEM = "syclama-key";
export const DOWN = "The server does not answer. Check that it is running.";
let key = "";
try {
  key = localStorage.getItem(KEY_ITEM) ?? "";
} catch {
  // The browser forbids storage, which the page says when it opens its conversations.
}

export const currentKey = () => key;

// Documents and mail put curly quotes and invisible characters around a key.
export function setKey(typed) {
  key = typed.replace(/[\p{Cc}\p{Cf}]/gu, "").replace(/^[\s‘’‚“”„«»]+|[\s‘’‚“”„«»]+$/g, "");
  try {
    localStorage.setItem(KEY_ITEM, key);
  } catch {
    // The key then lasts until the page is closed.
  }
}

function failure(status, error) {
  let text = error?.message ?? `the server answered with status ${status}`;
  text = `${text[0].toUpperCase()}${text.slice(1).replace(/\.?$/, ".")}`;
  if (status === 401) text = key ? "The server refused this API key. Check it, and enter it again." : "This server needs an API key.";
  if (status === 429) text = "The server is busy with other requests. Try again in a moment.";
  if (status >= 502 && !error) text = DOWN;
  return Object.assign(new Error(text), { status, code: error?.code });
}

export async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and fetch refuses any character above 255.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal });
  } catch {
    throw new Error(DOWN);
  }
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw failure(response.status, refusal?.error?.message ? refusal.error : null);
}

export async function callForJson(path, body) {
  const response = await call(path, body, AbortSignal.timeout(10_000));
  return response.json().catch(() => Promise.reject(new Error(DOWN)));
}

// Yields the events of a streamed answer, and throws if the stream ends before its last line.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const piece = await reader.read().catch(() => ({ done: true }));
    if (piece.done) throw new Error("The connection to the server was lost before the answer ended.");
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: [DONE]")) return;
      if (!line.startsWith("data: {")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw failure(500, event.error);
      yield event;
    }
  }
}
