// The request as curl or Python code. Each snippet is its `code`, and a `note` on how to run it.

const needsKey = () => !$("key-field").hidden;
const keyNote = () => (needsKey() ? " Set FOVEATE_API_KEY to your key first." : "");
const shellQuote = (text) => (/^[\w./:,@+-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// A file is too long for an argument. No line of JSON can equal the closing word.
const hereDocument = (json) => `<<'JSON'\n${json}\nJSON\n`;

function asCurl(asked) {
  const words = [
    `curl ${shellQuote(`${base}/v1/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey() ? ['-H "Authorization: Bearer $FOVEATE_API_KEY"'] : []),
    `--data-binary @- ${hereDocument(JSON.stringify(chatRequest(asked), null, 2))}`,
  ];
  return { code: words.join(" \\\n  "), note: `Sends this request to this server.${keyNote()}` };
}

function pythonLiteral(value) {
  const constants = { true: "True", false: "False", null: "None" };
  const convert = (line) => line.replace(/(?<=^| )(true|false|null)(?=,?$)/, (word) => constants[word]);
  return JSON.stringify(value, null, 4).split("\n").map(convert).join("\n    ");
}

function asPython(asked) {
  const fields = Object.entries(chatRequest(asked))
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `    ${name}=${pythonLiteral(value)},`);
  const key = needsKey() ? `os.environ["FOVEATE_API_KEY"]` : `"none"`;
  const code = `${needsKey() ? "import os\n\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${JSON.stringify(`${base}/v1`)}, api_key=${key})
response = client.chat.completions.create(\n${fields.join("\n")}\n)
print(response.choices[0].message.content)\n`;
  return { code, note: `Sends this request to this server, with the openai package.${keyNote()}` };
}
