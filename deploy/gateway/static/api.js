// Calls to the server, with every failure in plain words.

const base = location.origin + location.pathname.replace(/\/+$/, "");

// An error with an HTTP status.
class ServerError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const noReply = (cause) => new Error(`${cause} Check that it is running, and try again.`);

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const key = $("key").value.trim();
  // A header holds bytes, and fetch refuses characters above 255.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const options = { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) };
  const response = await inPlainWords(fetch(base + path, options));
  if (response.ok) return response;
  if (response.status === 401) {
    if (key !== $("key").value.trim()) return call(path, body, signal); // it has been corrected
    $("key-field").hidden = false;
    const message = key
      ? "The API key is wrong: check it, and enter it again."
      : "This server needs an API key: enter it at the top of the page.";
    throw new ServerError(401, message);
  }
  const failure = await response.json().catch(() => null);
  // A reply without our error body comes from a proxy.
  const fallback =
    response.status === 413
      ? "The request is too large for the server: send smaller or fewer files."
      : `The server is not available (status ${response.status}). Check that it is running, and try again.`;
  throw new ServerError(response.status, failure?.error?.message ?? fallback);
}

async function callForJson(path, body, signal) {
  return inPlainWords((await call(path, body, signal)).json());
}

// Each browser has its own terse message for a network failure.
async function inPlainWords(transfer, cause = `Cannot reach the server at ${location.host}.`) {
  try {
    return await transfer;
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw noReply(cause);
  }
}

async function* chunks(response) {
  const cause = "The connection to the server was lost.";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part; !(part = await inPlainWords(reader.read(), cause)).done; ) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw noReply(cause);
}
