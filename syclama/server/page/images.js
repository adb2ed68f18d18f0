// Takes images that are pasted, dropped or picked, and shows them. Each is a data URL.
import { button, byId, element } from "./dom.js";

const MOST_BYTES = 47 * 2 ** 20;  // In base64, a larger file would not fit in a request.
const shownImages = new WeakMap();

// With `onChange`, each image has a button that removes it.
export function drawImages(list, urls, onChange) {
  if (shownImages.get(list) === urls) return;
  shownImages.set(list, urls);
  const items = urls.map((src, index) => {
    const item = element("li", {}, element("img", { src, alt: "Image" }));
    const remove = () => onChange(urls.filter((_, other) => other !== index));
    if (onChange) item.append(Object.assign(button("×", remove), { ariaLabel: "Remove image" }));
    return item;
  });
  list.replaceChildren(...items);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

export function listenForImages(attach, complain) {
  async function add(files) {
    if (byId("attach").hidden) return complain("This model cannot see images. Choose one that can, or start the server with --mmproj FILE.");
    complain("");
    for (const file of files) {
      if (file.type && !file.type.startsWith("image/")) complain(`${file.name} is not an image.`);
      else if (file.size > MOST_BYTES) complain(`${file.name} is larger than ${MOST_BYTES / 2 ** 20} MiB.`);
      else await dataUrl(file).then(attach, () => complain(`${file.name} cannot be read.`));
    }
  }
  byId("attach").addEventListener("click", () => byId("picker").click());
  byId("picker").addEventListener("change", ({ target }) => {
    add([...target.files]);
    target.value = "";  // Otherwise the same file could not be picked again.
    byId("message").focus();
  });
  document.addEventListener("paste", ({ clipboardData }) => {
    // Office programs copy a picture of a text along with it, and the text is what is meant.
    const isText = clipboardData.types.includes("text/html") && clipboardData.getData("text/plain").trim();
    if (clipboardData.files.length && !isText) add([...clipboardData.files]);
  });
  // The browser would otherwise leave the conversation to show a dropped file.
  document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  document.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    add([...event.dataTransfer.files]);
  });
}
