// Markdown within a paragraph or a cell. A link or an image is shown as its text and its address:
// a model can be made to write any address, so none is followed or loaded. HTML stays as text,
// except <br>, which is the only way to break a line in a table's cell.

const MAX_NESTING = 12;
// A span has at most 1,000 characters, so that unmatched marks cannot take quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#>!+.-])/, // not brackets, which delimit LaTeX
    /(?<lineBreak><br ?\/?>)/,
    /(?<!`)(?<ticks>`{1,4})(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<math>\$\$[^$]{1,1000}\$\$|\$(?![\s\d])[^$\n]{1,1000}(?<!\s)\$|\\\([^\n]{1,1000}?\\\)|\\\[[^]{1,1000}?\\\])/,
    /!?\[(?<label>[^[\]\n]{0,1000})\]\((?<address>(?:[^()\n]|\([^()\n]{0,100}\)){1,1000})\)/,
    /(?<!\*)(?<stars>\*{1,3})(?![\s*])(?<starred>[^]{1,1000}?(?<![\s\\*])(?:\*(?=\*\*)|\*\*(?=\*))?)\k<stars>(?!\*)/,
    /(?<![\p{L}\p{N}_])(?<bars>_{1,3})(?![\s_])(?<barred>[^]{1,1000}?)(?<![\s\\_])\k<bars>(?![\p{L}\p{N}_])/u,
    /~~(?![\s~])(?<struck>[^~]{1,1000})~~/,
  ].map(({ source }) => source).join("|"),
  "gu",
);

function inlineNode(groups, depth) {
  const { escaped, lineBreak, code, math, label, address, stars, starred, bars, barred, struck } = groups;
  const inner = (text) => renderInline(text, depth + 1);
  if (escaped || math) return escaped ?? math;
  if (lineBreak) return element("br");
  if (code) return element("code", {}, code.replace(/^ (.+) $/, "$1"));
  if (address) return element("span", {}, inner(label), element("span", { className: "address" }, ` (${address})`));
  if (struck) return element("del", {}, inner(struck));
  const marks = (stars ?? bars).length;
  const content = marks === 2 ? inner(starred ?? barred) : element("em", {}, inner(starred ?? barred));
  return marks === 1 ? content : element("strong", {}, content);
}

function renderInline(text, depth = 0) {
  const nodes = new DocumentFragment();
  let end = 0;
  for (const match of depth < MAX_NESTING ? text.matchAll(INLINE) : []) {
    nodes.append(text.slice(end, match.index), inlineNode(match.groups, depth));
    end = match.index + match[0].length;
  }
  nodes.append(text.slice(end));
  return nodes;
}
