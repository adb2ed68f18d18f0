// What is known of the server: whether it answers, its chat models, and the state of one of them.
import { callForJson, currentKey } from "./api.js";

export const server = Object.assign(new EventTarget(), { isKnown: false, models: [], props: null, error: null });
let refusedKey = null;
let nRefreshes = 0;

function chatModels(list) {
  const capabilities = new Map(list.models.map((model) => [model.model, model.capabilities]));
  return list.data
    .filter((model) => capabilities.get(model.id)?.includes("completion"))
    .map((model) => ({
      id: model.id,
      status: model.status?.value ?? "loaded",
      seesImages: model.architecture.input_modalities.includes("image"),
      nCtx: model.max_model_len,
    }));
}

// Returns the model of that name. Failing that, one that is loaded answers soonest.
export function modelFor(name) {
  const { models } = server;
  return models.find(({ id }) => id === name) ?? models.find(({ status }) => status === "loaded") ?? models[0];
}

export async function refresh(modelName) {
  // Asking again with a refused key would only fill the server's log.
  const key = currentKey();
  if (key === refusedKey) return;
  const number = ++nRefreshes;
  try {
    const models = chatModels(await callForJson("v1/models"));
    if (number !== nRefreshes) return;
    refusedKey = null;
    Object.assign(server, { isKnown: true, models, error: null });
    // Looking at the page must not load a model.
    const model = modelFor(modelName);
    const path = model?.status === "loaded" && `props?model=${encodeURIComponent(model.id)}&autoload=false`;
    server.props = path ? await callForJson(path).catch(() => null) : null;
  } catch (error) {
    if (number !== nRefreshes) return;
    if (error.status === 401) refusedKey = key;
    Object.assign(server, { props: null, error });
  }
  server.dispatchEvent(new Event("change"));
}

export function forgetRefusal() {
  refusedKey = null;
}
