// Indents JSON that may be unfinished. Parsing it would round long numbers and reorder keys.

const JSON_TOKEN = /"(?:[^"\\]|\\.?)*"?|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/g;
const MAX_INDENT = 32;

function renderJson(text) {
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.max(0, Math.min(depth, MAX_INDENT)))}`;
  const pieces = (text.match(JSON_TOKEN) ?? []).map((token) => {
    const opens = token === "{" || token === "[";
    const closes = token === "}" || token === "]";
    depth += opens - closes;
    if (opens || token === ",") return token + newLine();
    if (closes) return newLine() + token;
    return token === ":" ? ": " : token;
  });
  return element("pre", {}, pieces.join(""));
}
