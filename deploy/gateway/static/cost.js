// Counts the prompt's tokens, and gives each file its share.

let countController = null; // the AbortController of the count in flight

// For a change that makes the old counts wrong.
async function measure() {
  for (const file of files.filter(({ sizes }) => sizes.length)) {
    file.sizes = [];
    drawFile(file);
  }
  $("cost").textContent = "";
  await recount();
}

// Keeps the old counts until the new ones arrive. Clearing them when the question loses focus
// would move the button that is being clicked.
async function recount() {
  countController?.abort();
  countController = new AbortController();
  const { signal } = countController;
  markOutdated();
  if (!models.size) await listModels(signal);
  await checkFiles();
  markOutdated();
  const asked = upcomingTurns();
  const counted = filesByTurn(asked).flat();
  if (!counted.length && !turns.length) return void ($("cost").textContent = "");
  const prompt = await callForJson("/tokenize", promptRequest(asked), signal);
  for (const file of counted) {
    file.sizes = file.kind === "video" ? prompt.videos.splice(0, 1) : prompt.images.splice(0, file.previews.length);
    drawFile(file);
  }
  $("cost").textContent =
    `The prompt takes ${formatNumber(prompt.count)} of ${pluralize(prompt.max_model_len, "token")}` +
    (counted.length ? `, ${formatNumber(prompt.image_tokens)} of them for files.` : ".") +
    (prompt.detail_reduced ? " The detail was reduced to fit." : "");
}
