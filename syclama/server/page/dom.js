// Small helpers for building the page. A string among an element's children is always text, and never HTML.
export const byId = (id) => document.getElementById(id);
export const count = (number) => Math.round(number).toLocaleString("en");

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick, className = "") => element("button", { type: "button", className, onclick }, label);

// Writing the same text again would end a selection in it, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight + textarea.offsetHeight - textarea.clientHeight}px`;
}

// A phone's keyboard has no Shift+Enter, so there Enter starts a line.
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    const startsLine = event.shiftKey || (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey);
    // Safari reports the Enter that ends a composition only through this key code.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || startsLine || isComposing) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

const shownMessages = new WeakMap();

// A message is null, or has a `text` and perhaps an `action` with its `label`.
export function showMessage(box, message) {
  if (shownMessages.get(box) === message) return;
  shownMessages.set(box, message);
  box.hidden = !message;
  box.replaceChildren();
  if (message) box.append(element("span", {}, message.text));
  if (message?.action) box.append(button(message.label, message.action));
}
