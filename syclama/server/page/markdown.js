// Markdown as elements and text nodes. No text is ever parsed as HTML, and no image is fetched.
export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

const DEEPEST = 8;
const SPAN = /\\([!-/:-@[-`{-~])|(`+)([^`\n].{0,2000}?)\2(?!`)|\*\*(\S.{0,2000}?)\*\*|~~(\S.{0,2000}?)~~|\*([^\s*][^*\n]{0,2000})\*|\b_([^\s_][^_\n]{0,2000})_\b|!?\[([^\]\n]{1,500})\]\((https?:\/\/[^\s)]{1,2000})\)/g;
const FENCE = /^\s*(`{3,}|~{3,})/, ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/, HEADING = /^(#{1,6})\s+(.*)/;
const QUOTE = /^\s*> ?/, RULE = /^\s*(?:-{3,}|\*{3,}|_{3,})\s*$/, UNDER_HEAD = /^(?=.*\|)(?=.*-)[\s|:-]+$/;

function spans(text) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(SPAN)) {
    const [whole, escaped, , code, strong, struck, starred, underlined, label, address] = match;
    nodes.push(text.slice(at, match.index));
    at = match.index + whole.length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", code));
    else if (label) nodes.push(Object.assign(element("a", label), { href: address, target: "_blank", rel: "noopener noreferrer" }));
    else nodes.push(element(strong ? "strong" : struck ? "del" : "em", ...spans(strong ?? struck ?? starred ?? underlined)));
  }
  return [...nodes, text.slice(at)];
}

function takeWhile(lines, test) {
  const end = lines.findIndex((line, index) => !test(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function list(lines, depth) {
  const [, indent, first] = lines[0].match(ITEM), made = element(first ? "ol" : "ul");
  if (first) made.start = first;
  for (let item; (item = lines[0]?.match(ITEM)) && item[1] === indent && !item[2] === !first; ) {
    const opening = lines.shift().slice(item[0].length), inner = new RegExp(`^\\s{0,${item[0].length}}`);
    const rest = takeWhile(lines, (line) => !line.trim() || line.search(/\S/) > indent.length);
    const [head, ...others] = blocks([opening, ...rest.map((line) => line.replace(inner, ""))], depth + 1);
    made.append(element("li", ...(head?.tagName === "P" ? head.childNodes : [head ?? ""]), ...others));
  }
  return made;
}

function table(lines) {
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  const row = (line, tag) => element("tr", ...line.trim().replace(/^\||\|$/g, "").split("|").map((cell) => element(tag, ...spans(cell.trim()))));
  return element("table", row(head, "th"), ...body.map((line) => row(line, "td")));
}

function blocks(lines, depth) {
  const made = [], startsBlock = (line) => [FENCE, ITEM, HEADING, QUOTE, RULE].some((kind) => kind.test(line));
  const startsTable = (index) => lines[index].includes("|") && UNDER_HEAD.test(lines[index + 1] ?? "");
  while (lines.length) {
    const line = lines[0], fence = line.match(FENCE), heading = line.match(HEADING);
    if (!line.trim()) lines.shift();
    else if (fence) {
      const code = takeWhile(lines, (each, index) => !index || !each.trim().startsWith(fence[1]));
      lines.shift();
      made.push(element("pre", element("code", code.slice(1).join("\n"))));
    } else if (heading) made.push(element(`h${heading[1].length}`, ...spans(lines.shift().replace(HEADING, "$2"))));
    else if (RULE.test(line)) made.push(lines.shift() && element("hr"));
    else if (depth < DEEPEST && ITEM.test(line)) made.push(list(lines, depth));
    else if (depth < DEEPEST && QUOTE.test(line)) {
      const quoted = takeWhile(lines, (each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      made.push(element("blockquote", ...blocks(quoted, depth + 1)));
    } else if (startsTable(0)) made.push(table(lines));
    else {
      const own = takeWhile(lines, (each, index) => !index || (each.trim() && !startsBlock(each) && !startsTable(index)));
      made.push(element("p", ...spans(own.join("\n"))));
    }
  }
  return made;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
