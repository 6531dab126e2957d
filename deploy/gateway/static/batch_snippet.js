// The request as a `foveate batch` command, which loads the model itself.

const ENGINE_NOTE = "Add the server's own engine options, such as --quantization, if it has any.";

function batchCommand(input, output, flags) {
  const detail = $("detail").value === "auto" ? undefined : $("detail").value;
  const given = Object.entries({ ...flags, detail }).filter(([, value]) => value !== undefined);
  const words = given.map(([name, value]) => `--${name} ${shellQuote(String(value))}`);
  return `${[`foveate batch ${input} ${output}`, ...words].join(" \\\n  ")}\n`;
}

// One question about one file becomes that question about each file of a folder.
function folderJob(question, file) {
  const { pages, dpi, ...videoOptions } = file.options;
  const hasVideoOptions = Object.values(videoOptions).some((value) => value !== undefined);
  const { root, parent } = chosenModel();
  const code = batchCommand("inputs", "answers", {
    model: root,
    prompt: question,
    "system-prompt": fieldValue($("system")),
    "json-schema": JSON.stringify(chosenSchema()),
    "max-tokens": fieldValue($("max-tokens")),
    temperature: fieldValue($("temperature")),
    pages,
    dpi,
    "mm-processor-kwargs": hasVideoOptions ? JSON.stringify(videoOptions) : undefined,
  });
  const notes = [
    "Asks this about each file in the folder “inputs”, and writes a row for each to “answers”.",
    ...(file.previews.length > 1 ? ["Each page is then asked about alone."] : []),
    ...(parent ? ["The adapter runs on the base model that its adapter_config.json names."] : []),
  ];
  return { code, note: [...notes, ENGINE_NOTE].join(" ") };
}

// Flags cannot describe any other request, so it becomes a line of an OpenAI batch file.
function requestFileJob(asked) {
  const line = { custom_id: "1", method: "POST", url: "/v1/chat/completions", body: chatRequest(asked) };
  const { id, root, parent } = chosenModel();
  const flags = parent ? { model: models.get(parent).root, "lora-modules": `${id}=${root}` } : { model: root };
  const input = "playground-requests.jsonl";
  return {
    code: `cat > ${input} ${hereDocument(JSON.stringify(line))}${batchCommand(input, "answers.jsonl", flags)}`,
    note: `Writes this request as an OpenAI batch file, and answers it. Add a line for each further request. ${ENGINE_NOTE}`,
  };
}

function asBatch(asked) {
  const [{ question }] = asked;
  const isAboutOneFile = asked.length === 1 && usableFiles().length === 1 && question;
  return isAboutOneFile ? folderJob(question, usableFiles()[0]) : requestFileJob(asked);
}
