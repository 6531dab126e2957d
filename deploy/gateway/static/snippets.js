// The request as curl or Python code. The API key is never copied.

const needsKey = () => !$("key-field").hidden;

function asCurl() {
  const key = needsKey() ? ` \\\n  -H "Authorization: Bearer $FOVEATE_API_KEY"` : "";
  const url = `${base}/v1/chat/completions`.replaceAll("'", "%27");
  // The body goes through standard input, since an image exceeds the limit on an argument's size.
  return `curl '${url}' \\\n  -H 'Content-Type: application/json'${key} \\
  --data-binary @- <<'JSON'\n${JSON.stringify(request(), null, 2)}\nJSON\n`;
}

function asPython() {
  const fields = Object.entries(request())
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `${name}=${JSON.stringify(value, null, 4)},`.replace(/^/gm, "    "));
  const key = needsKey() ? `os.environ["FOVEATE_API_KEY"]` : `"none"`;
  return `${needsKey() ? "import os\n\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${JSON.stringify(`${base}/v1`)}, api_key=${key})
response = client.chat.completions.create(\n${fields.join("\n")}\n)
print(response.choices[0].message.content)\n`;
}

async function copy(makeCode) {
  if (!models.size) await listModels();
  await checkImages();
  const code = makeCode();
  $("code").textContent = code.replace(/(;base64,[^"]{12})[^"]+/g, "$1…");
  $("code").hidden = false;
  $("copied").textContent = "";
  try {
    await navigator.clipboard.writeText(code);
  } catch { // the Clipboard API is unavailable on plain HTTP, and a user can deny it
    const field = document.body.appendChild(element("textarea", { value: code }));
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    if (!isCopied) throw new Error("The browser did not allow the copy: click again.");
  }
  $("copied").textContent = usableImages().length ? "Copied, with the whole images." : "Copied.";
}
