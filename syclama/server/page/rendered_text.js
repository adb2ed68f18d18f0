// Shows a growing answer as Markdown, which the server renders. Text that is not rendered yet is shown as it is.
//
// Only the last block can still change, so only that is sent again. A long one is sent less and less often, which keeps
// the work in proportion to the answer's length.
import { callForJson } from "./api.js";
import { copy } from "./clipboard.js";
import { element } from "./dom.js";
import { patchChildren } from "./patch.js";

const MAX_CHARACTERS = 100_000;  // This is the server's limit.
const MAX_SENT_PER_NEW_CHARACTER = 30;
const PAUSE_MS = 80;
let queue = Promise.resolve();

// The answers of a long conversation take turns, so that they do not fill the browser's connections.
function renderBlocks(text) {
  const rendering = queue.then(() => callForJson("render-markdown", { text }));
  queue = rendering.catch(() => {});
  return rendering;
}

function wrap(node, className, ...before) {
  const wrapper = element("div", { className }, ...before);
  node.replaceWith(wrapper);
  wrapper.append(node);
}

// This is the only HTML that the page parses. The server has escaped all of the model's text in it.
function nodeOf({ html }) {
  const { content } = element("template", { innerHTML: html });
  for (const link of content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  for (const table of content.querySelectorAll("table")) wrap(table, "table");
  for (const pre of content.querySelectorAll("pre")) {
    const language = element("span", {}, pre.firstChild.className.replace("language-", ""));
    const button = element("button", { type: "button", className: "quiet", ariaLabel: "Copy code" }, "Copy");
    wrap(pre, "code", element("div", { className: "row" }, language, button));
  }
  return content.firstElementChild;
}

function copyCode({ target }) {
  if (target.matches(".code button")) copy(target.closest(".code").querySelector("pre").textContent.replace(/\n$/, ""), target);
}

export class RenderedText {
  node = element("div", { className: "text", onclick: copyCode });
  #text = "";
  #isComplete = false;
  #isBusy = false;
  #hasFailed = false;
  #needsLastPass = true;
  // The first `#nSettledBlocks` children are final, and hold the first `#nSettled` characters.
  #nSettledBlocks = 0;
  #nSettled = 0;
  #nRendered = 0;
  #nShown = 0;
  // New text is added to this node until it is rendered.
  #plain = null;

  // `text` must continue the text of the last call.
  update(text, isComplete) {
    if (isComplete && !this.#isComplete) this.#hasFailed = false;
    this.#text = text;
    this.#isComplete = isComplete;
    if (isComplete && !this.#nShown) this.#showPlain();
    this.#catchUp();
  }

  // The server is back.
  retry() {
    this.#hasFailed = false;
    this.#catchUp();
  }

  get #isDue() {
    if (this.#hasFailed || !this.#text) return false;
    const nNew = this.#text.length - this.#nRendered;
    if (this.#isComplete) return this.#needsLastPass || nNew > 0;
    return nNew > 0 && nNew * MAX_SENT_PER_NEW_CHARACTER >= this.#text.length - this.#nSettled;
  }

  async #catchUp() {
    if (this.#isBusy) return;
    this.#isBusy = true;
    while (this.#isDue || this.#nShown < this.#text.length) {
      if (this.#isDue) await this.#render().catch(() => (this.#hasFailed = true));
      else this.#showPlain();
      if (!this.#isComplete) await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    this.#isBusy = false;
  }

  async #render() {
    // A link may be defined after its use, so a complete text is rendered once more as a whole.
    const isLastPass = this.#isComplete;
    const isWhole = isLastPass && this.#text.length <= MAX_CHARACTERS;
    const start = isWhole ? 0 : this.#nSettled;
    const firstBlock = isWhole ? 0 : this.#nSettledBlocks;
    const source = this.#text.slice(start, start + MAX_CHARACTERS);
    const { blocks } = await renderBlocks(source);
    patchChildren(this.node, blocks.map(nodeOf), firstBlock);

    // A block on the unfinished last line may yet turn out to continue the one before it.
    const lineStarts = [0, ...[...source.matchAll(/\r\n?|\n/g)].map((end) => end.index + end[0].length)];
    const nSettling = Math.max(blocks.findLastIndex(({ line }) => line < lineStarts.length - 1), 0);
    this.#nSettledBlocks = firstBlock + nSettling;
    this.#nSettled = start + (nSettling ? lineStarts[blocks[nSettling].line] : 0);
    this.#nRendered = start + source.length;
    this.#nShown = this.#nRendered;
    this.#plain = null;
    if (isLastPass) this.#needsLastPass = false;
    if (!nSettling && source.length === MAX_CHARACTERS) throw new RangeError("the block is too long");
  }

  #showPlain() {
    if (this.#nShown === this.#text.length) return;
    this.#plain ??= this.#endOfText();
    this.#plain.appendData(this.#text.slice(this.#nShown));
    this.#nShown = this.#text.length;
  }

  // Returns the text node that continues the last code or paragraph, or else that of a new paragraph.
  #endOfText() {
    let last = this.node;
    while (last.lastElementChild && !last.matches("p, code, table")) last = last.lastElementChild;
    if (!last.matches("p, pre code")) last = this.node.appendChild(element("p"));
    const node = last.lastChild instanceof Text ? last.lastChild : last.appendChild(new Text());
    if (last.matches("p") && last.textContent) {
      // Rendering has trimmed the paragraph's end.
      const rendered = this.#text.slice(this.#nSettled, this.#nShown);
      node.appendData(rendered.slice(rendered.trimEnd().length));
    }
    return node;
  }
}
