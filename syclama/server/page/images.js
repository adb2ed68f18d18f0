// The images that wait to be sent with the next message. Each is a data URL.
import { element } from "./markdown.js";

const MOST_BYTES = 47 * 2 ** 20;  // In base64, a larger file would not fit in a request.
const byId = (id) => document.getElementById(id);

export const thumbnail = (url) => Object.assign(element("img"), { src: url, alt: "Image", className: "thumbnail" });

export function offerImages(sees) {
  byId("attach").hidden = !sees;
}

export function attach(url) {
  const remove = Object.assign(element("button", "×"), { type: "button", ariaLabel: "Remove image" });
  const item = element("li", thumbnail(url), remove);
  remove.addEventListener("click", () => item.remove());
  byId("images").append(item);
}

export function takeImages() {
  const urls = [...byId("images").querySelectorAll("img")].map((image) => image.src);
  byId("images").replaceChildren();
  return urls;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

export function listenForImages(complain) {
  async function add(files) {
    if (byId("attach").hidden) return complain("This model cannot see images. Start the server with --mmproj FILE.");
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
