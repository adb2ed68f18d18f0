// Makes elements equal to new ones by changing as little as possible, so that selections and scroll positions stay.
const ATTRIBUTES = ["class", "href", "title", "start"];

function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let nSame = 0;
  while (nSame < old.length && old[nSame] === text[nSame]) nSame++;
  node.replaceData(nSame, old.length - nSame, text.slice(nSame));
}

function patchElement(node, wanted) {
  for (const name of ATTRIBUTES) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
    else if (node.getAttribute(name) !== wanted.getAttribute(name)) node.setAttribute(name, wanted.getAttribute(name));
  }
  patchChildren(node, [...wanted.childNodes]);
}

// The children from `first` on become like `wanted`.
export function patchChildren(parent, wanted, first = 0) {
  for (const [index, child] of wanted.entries()) {
    const old = parent.childNodes[first + index];
    if (!old) parent.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old.nodeType === Node.TEXT_NODE) patchText(old, child.data);
    else patchElement(old, child);
  }
  while (parent.childNodes.length > first + wanted.length) parent.lastChild.remove();
}
