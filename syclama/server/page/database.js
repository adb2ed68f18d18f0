// Keeps conversations in IndexedDB. Each has a summary for the list, and parts that are written one at a time, so that
// a keystroke does not write the images again.
const KEEP_DELETED_MS = 24 * 3600 * 1000;
let opening = null;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("syclama", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("summaries", { keyPath: "id" });
    request.result.createObjectStore("parts");
  };
  const database = await result(request);
  // The browser closes the database when the user clears the site's data.
  database.onclose = () => (opening = null);
  return database;
}

async function transact(mode, work) {
  const database = await (opening ??= open());
  const transaction = database.transaction(["summaries", "parts"], mode);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const working = async () => work(transaction.objectStore("summaries"), transaction.objectStore("parts"), transaction);
  const [value] = await Promise.all([working(), ended]);
  return value;
}

async function write(work) {
  try {
    return await transact("readwrite", work);
  } catch (error) {
    if (error?.name !== "QuotaExceededError") throw error;
    await purgeDeleted(0);
    return transact("readwrite", work);
  }
}

export const readSummaries = () => transact("readonly", (summaries) => result(summaries.getAll()));

export const readPart = (id, name) => transact("readonly", (_, parts) => result(parts.get([id, name])));

export const writePart = (summary, name, value) =>
  write((summaries, parts, transaction) => {
    parts.put(value, [summary.id, name]);
    summaries.put(summary);
    transaction.commit();  // The write then outlives a page that is closing.
  });

// Writes the turns and returns true, unless another tab has changed them since the revision `base`.
export const writeHistory = (summary, history, base) =>
  write(async (summaries, parts) => {
    const stored = await result(parts.get([summary.id, "revision"]));
    if (stored && stored !== base) return false;
    parts.put(history, [summary.id, "history"]);
    parts.put(history.revision, [summary.id, "revision"]);
    summaries.put(summary);
    return true;
  });

// A deleted conversation is only marked, so that this can be undone. `time` is 0 to restore it.
export const markDeleted = (id, time) =>
  write(async (summaries) => {
    const summary = await result(summaries.get(id));
    if (summary) summaries.put({ ...summary, deleted: time });
  });

export const purgeDeleted = (age = KEEP_DELETED_MS) =>
  transact("readwrite", async (summaries, parts) => {
    for (const { id, deleted } of await result(summaries.getAll())) {
      if (!deleted || deleted > Date.now() - age) continue;
      summaries.delete(id);
      parts.delete(IDBKeyRange.bound([id], [id, []]));
    }
  });
