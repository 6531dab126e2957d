// Builds the bodies of requests from turns, files and settings.

function filePart({ kind, name, url, options }, detail) {
  if (kind === "video") return { type: "video_url", video_url: { url, detail }, ...options };
  if (kind === "image") return { type: "image_url", image_url: { url, detail } };
  return { type: "file", file: { filename: name, file_data: url, detail }, ...options };
}

// The files come before the text, so that another question about them hits the prefix cache.
function userMessage(sent, text, detail) {
  const parts = sent.map((file) => filePart(file, detail));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}

// The last of `asked` is the turn to answer, and takes the files that no earlier turn has.
function filesByTurn(asked) {
  const owner = (file) => (asked.includes(file.turn) ? file.turn : asked.at(-1));
  return asked.map((turn) => usableFiles().filter((file) => owner(file) === turn));
}

// The fields that /tokenize takes too.
function promptRequest(asked) {
  const system = fieldValue($("system"));
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const [index, sent] of filesByTurn(asked).entries()) {
    const { question, answer } = asked[index];
    messages.push(userMessage(sent, question, chosenDetail()));
    if (index < asked.length - 1) messages.push({ role: "assistant", content: answer.text });
  }
  return { model: $("model").value, messages, max_tokens: fieldValue($("max-tokens")) };
}

function chatRequest(asked) {
  const schema = chosenSchema();
  return {
    ...promptRequest(asked),
    temperature: fieldValue($("temperature")),
    response_format: schema && { type: "json_schema", json_schema: { name: "answer", schema } },
  };
}

// The key, the server's models and the files may all have changed since the last call.
async function prepareRequest(signal) {
  checkSettings();
  await listModels(signal);
  const stopped = new Promise((_, reject) => signal?.addEventListener("abort", () => reject(signal.reason)));
  await Promise.race([checkFiles(), stopped]);
  if (files.length && !usableFiles().length) {
    throw new Error("No attached file can be used. Attach another, or remove them to ask without one.");
  }
}
