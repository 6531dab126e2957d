// Markdown's blocks, as models write them: headings, code, quotes, lists, tables and rules.
// The text may end anywhere, since it is drawn as it streams. A paragraph keeps its line breaks.

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

const indentOf = (line) => line.search(/[^ ]|$/);
const unindent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function endOfRun(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

// Each reader takes the block at `start`, and returns its element and the index of the next line.

function readCode(lines, start) {
  const [, indent, fence] = FENCE.exec(lines[start]);
  const isClosing = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const end = endOfRun(lines, start + 1, (line) => !isClosing(line));
  const code = lines.slice(start + 1, end).map((line) => unindent(line, indent.length));
  return [element("pre", {}, code.join("\n")), end + 1];
}

function readHeading(lines, start) {
  const [, marks, text] = HEADING.exec(lines[start]);
  const level = Math.min(6, marks.length + 2); // below the page's own headings
  return [element(`h${level}`, {}, renderInline(text)), start + 1];
}

const readRule = (_, start) => [element("hr"), start + 1];

function readQuote(lines, start, depth) {
  const end = endOfRun(lines, start, (line) => QUOTE.test(line));
  const quoted = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, renderBlocks(quoted, depth + 1)), end];
}

function readList(lines, start, depth) {
  const [, indent, number] = ITEM.exec(lines[start]);
  const list = number ? element("ol", { start: Number(number) }) : element("ul");
  const isInside = (line) => !line.trim() || indentOf(line) >= indent.length + 2;
  let next = start;
  for (let item; (item = ITEM.exec(lines[next] ?? "")) && !item[2] === !number && !RULE.test(lines[next]); ) {
    const width = item[0].length;
    const end = endOfRun(lines, next + 1, isInside);
    const content = [lines[next].slice(width), ...lines.slice(next + 1, end).map((line) => unindent(line, width))];
    list.append(element("li", {}, renderBlocks(content, depth + 1)));
    next = end;
  }
  return [list, next];
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, start) {
  const isDivider = (line) => line?.includes("|") && cellsOf(line).every((cell) => /^:?-+:?$/.test(cell));
  return lines[start].includes("|") && isDivider(lines[start + 1]);
}

function readTable(lines, start) {
  const alignmentOf = (cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "center" : "right");
  const alignments = cellsOf(lines[start + 1]).map(alignmentOf);
  const table = element("table");
  const addRow = (line, tag) => {
    const row = table.appendChild(element("tr"));
    for (const [column, cell] of cellsOf(line).entries()) {
      row.append(element(tag, { className: alignments[column] ?? "" }, renderInline(cell)));
    }
  };
  const end = endOfRun(lines, start + 2, (line) => line.includes("|"));
  addRow(lines[start], "th");
  for (const line of lines.slice(start + 2, end)) addRow(line, "td");
  return [element("div", { className: "table" }, table), end];
}

function readParagraph(lines, start, depth) {
  const end = endOfRun(lines, start + 1, (line, index) => line.trim() && readerAt(lines, index, depth) === readParagraph);
  return [element("p", {}, renderInline(lines.slice(start, end).join("\n").trim())), end];
}

function readerAt(lines, index, depth) {
  const line = lines[index];
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (RULE.test(line)) return readRule;
  if (depth < MAX_NESTING && QUOTE.test(line)) return readQuote;
  if (depth < MAX_NESTING && ITEM.test(line)) return readList;
  return startsTable(lines, index) ? readTable : readParagraph;
}

function renderBlocks(lines, depth) {
  const blocks = new DocumentFragment();
  let next = 0;
  while ((next = endOfRun(lines, next, (line) => !line.trim())) < lines.length) {
    const [block, end] = readerAt(lines, next, depth)(lines, next, depth);
    blocks.append(block);
    next = end;
  }
  return blocks;
}

const renderMarkdown = (text) => renderBlocks(text.split(/\r?\n/), 0);
