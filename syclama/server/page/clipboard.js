// Copies text, also over plain HTTP from another host, where browsers have no clipboard API.
import { element } from "./dom.js";

function copyBySelecting(text) {
  const focused = document.activeElement;
  const holder = element("textarea", { value: text, readOnly: true, className: "offscreen" });
  document.body.append(holder);
  holder.select();
  const hasCopied = document.execCommand("copy");
  holder.remove();
  focused?.focus({ preventScroll: true });
  return hasCopied;
}

export async function copy(text, button) {
  let hasCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    hasCopied = copyBySelecting(text);
  }
  button.dataset.result = hasCopied ? "✓" : "failed";
  setTimeout(() => delete button.dataset.result, 2000);
}
