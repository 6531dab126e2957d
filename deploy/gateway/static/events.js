// Connects the page's controls, and pasting and dropping.

const KEY_PAUSE_MS = 700; // a key is tried once the typing pauses
let keyTimer = null;

async function connect() {
  clearTimeout(keyTimer);
  await listModels();
  await recount();
}

function attach(files) {
  addImages(files);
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
  else showMessage("error", "That holds no image file. Save the image, then attach the file.");
}

$("drop").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
document.addEventListener("paste", (event) => receive(event, event.clipboardData));
document.addEventListener("drop", (event) => receive(event, event.dataTransfer));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
for (const name of ["dragleave", "drop"]) {
  document.addEventListener(name, () => document.body.classList.remove("dragging"));
}
document.addEventListener("input", markAnswer);
$("model").onchange = () => {
  showDefaultDetail();
  withErrorDisplay(measure);
};
$("detail").onchange = () => {
  isDetailChosen = true;
  withErrorDisplay(measure);
};
for (const id of ["question", "max-tokens"]) $(id).onchange = () => withErrorDisplay(recount);
$("key").onchange = () => withErrorDisplay(connect);
$("key").oninput = () => {
  clearTimeout(keyTimer);
  keyTimer = setTimeout(() => withErrorDisplay(connect), KEY_PAUSE_MS);
};
$("send").onclick = () => (chatController ? chatController.abort() : withErrorDisplay(ask));
$("question").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !chatController) withErrorDisplay(ask);
};
$("curl").onclick = () => withErrorDisplay(() => copy(asCurl));
$("python").onclick = () => withErrorDisplay(() => copy(asPython));
withErrorDisplay(connect);
