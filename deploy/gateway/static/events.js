// Connects the page's controls.

const KEY_PAUSE_MS = 700; // a key is tried once the typing pauses
let keyTimer = null;

async function connect() {
  clearTimeout(keyTimer);
  await listModels();
  await recount();
}

$("key").onchange = () => withErrorDisplay(connect);
$("key").oninput = () => {
  clearTimeout(keyTimer);
  keyTimer = setTimeout(() => withErrorDisplay(connect), KEY_PAUSE_MS);
};
$("model").onchange = () => {
  showDefaultDetail();
  withErrorDisplay(measure);
};

// Files
$("files").accept = ["image/*,video/*,.avif,.heic,.heif,.pdf,.tif,.tiff", ...VIDEO_ENDINGS].join();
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

// An error goes at the first keystroke. If it went when the field lost the focus, it would move the
// button that is being clicked.
document.addEventListener("input", () => showMessage("error", ""));

// Settings
$("settings").oninput = markOutdated;
$("schema").oninput = showSchemaNote;
$("detail").onchange = () => {
  isDetailChosen = true;
  withErrorDisplay(measure);
};
for (const id of ["question", "max-tokens", "system"]) $(id).onchange = () => withErrorDisplay(recount);

// The conversation
$("send").onclick = () => (chatController ? chatController.abort() : withErrorDisplay(ask));
$("retry").onclick = () => withErrorDisplay(answerLastTurn);
$("edit").onclick = () => withErrorDisplay(() => editFrom(turns.length - 1));
$("restart").onclick = () => withErrorDisplay(() => editFrom(0));
$("is-formatted").onchange = () => turns.forEach(drawTurn);
document.addEventListener("keydown", (event) => {
  if (event.isComposing) return; // an input method uses these keys too
  if (event.key === "Escape") chatController?.abort();
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || chatController) return;
  event.preventDefault();
  event.target.blur(); // a file's option is read when its field loses the focus
  event.target.focus();
  withErrorDisplay(turns.length && !hasNewInput() ? answerLastTurn : ask);
});

// Code
for (const [id, makeSnippet] of Object.entries({ curl: asCurl, python: asPython, batch: asBatch })) {
  $(id).onclick = () => withErrorDisplay(() => copy(makeSnippet));
}

showSchemaNote();
withErrorDisplay(connect);
