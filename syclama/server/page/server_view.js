// Shows the state of the server: the choice of model, the cache, a lost connection and the field for the API key.
import { currentKey, setKey } from "./api.js";
import { byId, count, element, setText } from "./dom.js";
import { forgetRefusal, modelFor, server } from "./server.js";

const STATUS_LABELS = { loading: " (loading…)", unloaded: " (not loaded)", sleeping: " (asleep)" };

function drawModels(chosen) {
  const select = byId("model");
  select.hidden = !chosen;
  // The options are updated in place, since replacing them would close an open list.
  select.length = Math.min(select.length, server.models.length);
  for (const [index, { id, status }] of server.models.entries()) {
    const option = select.options[index] ?? select.appendChild(element("option"));
    setText(option, id + (STATUS_LABELS[status] ?? ""));
    if (option.value !== id || !option.hasAttribute("value")) option.value = id;
  }
  if (chosen && select.value !== chosen.id) select.value = chosen.id;
}

function drawCache(props) {
  byId("details").hidden = !props?.cache;
  if (!props?.cache) return;
  const { pages, type_k, type_v, ram_bytes } = props.cache;
  const nPages = pages.active + pages.cached + pages.free || 1;
  const share = (part) => `${count((100 * part) / nPages)}%`;
  byId("used").value = 1 - pages.free / nPages;
  const lines = [
    `Cache: ${count(props.default_generation_settings.n_ctx)} tokens, ${type_k}/${type_v}`,
    `${share(pages.active)} in use, ${share(pages.cached)} kept for reuse`,
    `${count(ram_bytes / 2 ** 20)} MiB in host memory`,
    props.device,
  ];
  setText(byId("cache"), lines.join("\n"));
}

export function drawServer(chat) {
  const model = modelFor(chat.model);
  drawModels(model);
  drawCache(server.props);
  const text = server.error?.message ?? (server.isKnown && !model ? "This server has no model that can chat." : "");
  setText(byId("connection"), text);
  byId("connection").hidden = !text;
  byId("needs-key").hidden = server.error?.status !== 401;
  byId("forget-key").hidden = !currentKey();
  byId("attach").hidden = !model?.seesImages;
}

export function listenForKey(onChange) {
  function use(key) {
    setKey(key);
    forgetRefusal();
    onChange();
  }
  const field = byId("key");
  field.value = currentKey();
  field.addEventListener("change", () => use(field.value));
  byId("needs-key").addEventListener("submit", (event) => {
    event.preventDefault();
    use(field.value);
    byId("message").focus();
  });
  byId("forget-key").addEventListener("click", () => {
    field.value = "";
    use("");
  });
}
