// Streams the answer, and marks one that is incomplete or no longer fits the page's inputs.

let chatController = null; // the AbortController of the request in flight
let answeredInputs = null; // those of the answer that is shown
let endingNote = ""; // why that answer is incomplete

function currentInputs() {
  return {
    "the images": usableImages().map(({ id }) => id).join(),
    "the question": $("question").value,
    "the model": $("model").value,
    "the settings": ["detail", "max-tokens", "temperature"].map((id) => $(id).value).join(),
  };
}

function markAnswer() {
  const current = currentInputs();
  const changed = Object.keys(answeredInputs ?? {}).filter((name) => answeredInputs[name] !== current[name]);
  const outdated = changed.length
    ? `Out of date: ${new Intl.ListFormat("en").format(changed)} changed after this was asked.`
    : "";
  $("answer").classList.toggle("outdated", Boolean(outdated));
  showMessage("answer-status", `${endingNote} ${outdated}`.trim());
}

// The key, the server's models and the files may all have changed since the last call.
async function prepare(signal) {
  for (const field of [$("max-tokens"), $("temperature")]) {
    if (field.validity.badInput) throw new Error(`${field.labels[0].textContent.trim()} must be a number.`);
  }
  await listModels(signal);
  const stopped = new Promise((_, reject) => (signal.onabort = () => reject(signal.reason)));
  await Promise.race([checkImages(), stopped]);
  if (images.length && !usableImages().length) {
    throw new Error("No attached file can be used. Attach another, or remove them to ask without an image.");
  }
  if (!$("cost").textContent) recount().catch(() => {}); // the answer reports the same errors
}

async function streamAnswer(signal) {
  const start = performance.now();
  const seconds = () => `${((performance.now() - start) / 1000).toFixed(1)} s`;
  let text = "";
  let firstTokenTime = null;
  let reason = null;
  let summary = "";
  answeredInputs = currentInputs();
  const body = { ...request(), stream: true, stream_options: { include_usage: true } };
  for await (const { choices: [choice], usage } of chunks(await call("/v1/chat/completions", body, signal))) {
    firstTokenTime ??= seconds();
    text += choice?.delta.content ?? "";
    reason = choice?.finish_reason ?? reason;
    $("answer").textContent = text.trimStart();
    $("timing").textContent = `First token after ${firstTokenTime}`;
    if (!usage) continue;
    summary =
      `First token after ${firstTokenTime} · ${pluralize(usage.completion_tokens, "token")} in ${seconds()}` +
      ` · ${pluralize(usage.prompt_tokens_details.cached_tokens, "cached prompt token")}`;
  }
  $("timing").textContent = summary;
  if (reason === "length") endingNote = "Cut off at the token limit: this answer is incomplete.";
  else if (!text.trim()) endingNote = "The model's answer is empty.";
}

async function ask() {
  chatController = new AbortController();
  answeredInputs = null;
  endingNote = "";
  markAnswer();
  $("send").textContent = "Stop";
  $("answer").textContent = "";
  $("timing").textContent = "Waiting for the first token…";
  try {
    await prepare(chatController.signal);
    await streamAnswer(chatController.signal);
  } catch (error) {
    const isStopped = chatController.signal.aborted;
    if ($("answer").textContent) {
      endingNote = `${isStopped ? "Stopped" : "Interrupted"}: this answer is incomplete.`;
    } else {
      endingNote = isStopped ? "Stopped before the answer began." : "";
      answeredInputs = null;
    }
    $("timing").textContent = "";
    throw error;
  } finally {
    chatController = null;
    $("send").textContent = "Ask";
    markAnswer();
  }
}
