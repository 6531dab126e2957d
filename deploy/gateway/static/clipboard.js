// Copies code out, and takes pasted or dropped files and text in.

async function writeClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch { // the Clipboard API is unavailable on plain HTTP, and a user can deny it
    const focused = document.activeElement;
    const field = document.body.appendChild(element("textarea", { value: text }));
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    focused.focus();
    if (!isCopied) throw new Error("The browser did not allow the copy: click again.");
  }
}

async function copy(makeSnippet) {
  $("copied").textContent = "";
  await prepareRequest();
  const asked = upcomingTurns();
  if (!asked.length) throw new Error("Write a question, or attach a file.");
  const { code, note } = makeSnippet(asked);
  const shortened = code.replace(/(;base64,[\w+/]{12})[\w+/=]+/g, "$1…");
  showMessage("code", shortened);
  showMessage("code-note", note);
  await writeClipboard(code);
  $("copied").textContent = shortened === code ? "Copied." : "Copied, with the whole files.";
}

function attach(sources) {
  addFiles(sources);
  withErrorDisplay(measure);
}

function insertText(text) {
  const question = $("question");
  if (document.activeElement === question) {
    question.setRangeText(text, question.selectionStart, question.selectionEnd, "end");
  } else {
    const isUntouched = [question.defaultValue, ""].includes(question.value);
    question.value = isUntouched ? text : `${question.value}\n${text}`;
  }
}

// A file manager adds the files' names or paths as text, and a browser adds an image's address.
function textBesideFiles(transfer) {
  const text = transfer.getData("text/plain");
  const names = [...transfer.files].map(({ name }) => name);
  const addresses = transfer.getData("text/uri-list").split(/\r?\n/);
  const isLabel = (line) =>
    !line || addresses.includes(line) || names.includes(line.replace(/^(file:|\/|[A-Z]:\\)(.*[/\\])?/, ""));
  return text.split(/[\r\n]+/).every((line) => isLabel(line.trim())) ? "" : text;
}

function receive(event, transfer) {
  const hasFiles = transfer.files.length > 0;
  if (!hasFiles && event.target.closest?.("input, textarea")) return; // the browser inserts the text
  event.preventDefault(); // or a dropped link would replace the page
  const text = textBesideFiles(transfer);
  if (text) insertText(text);
  if (hasFiles) attach([...transfer.files]);
  else if (text) withErrorDisplay(recount);
  else showMessage("error", "That holds no file. Save it as a file, then attach that.");
}
