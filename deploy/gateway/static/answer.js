// Streams one answer, and times it. The times are the browser's, so they include the upload.

const MIN_RATE_MS = 100; // chunks that arrive together would give a meaningless rate

function newAnswer() {
  return {
    model: $("model").value,
    isJson: Boolean(fieldValue($("schema"))),
    inputs: null, // what it was asked with, once the request is sent
    text: "",
    reasoning: "",
    usage: null,
    first: null, // the time in ms and the tokens so far, at the first token
    last: null, // the same, at the latest token
    isFinished: false,
    note: "", // why it is incomplete
  };
}

async function streamAnswer(answer, request, signal, onChunk) {
  const start = performance.now();
  const body = { ...request, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  let reason = null;
  for await (const { choices: [choice], usage } of chunks(await call("/v1/chat/completions", body, signal))) {
    answer.text += choice?.delta.content ?? "";
    answer.reasoning += choice?.delta.reasoning ?? "";
    answer.usage = usage;
    reason = choice?.finish_reason ?? reason;
    if (usage.completion_tokens > (answer.last?.tokens ?? 0)) {
      answer.last = { ms: performance.now() - start, tokens: usage.completion_tokens };
      answer.first ??= answer.last;
    }
    onChunk();
  }
  if (reason === "length") answer.note = "Cut off at the token limit: this answer is incomplete.";
  else if (!answer.text.trim()) answer.note = "The model's answer is empty.";
}

// The rate counts only the tokens after the first chunk, so it does not include the prompt's time.
function describeTiming({ model, first, last, usage, isFinished }) {
  if (!first) return isFinished ? model : "Waiting for the first token…";
  const decodeMs = last.ms - first.ms;
  const rate = (1000 * (last.tokens - first.tokens)) / decodeMs;
  return [
    model,
    `first token after ${(first.ms / 1000).toFixed(2)} s`,
    ...(decodeMs >= MIN_RATE_MS ? [`${rate.toFixed(1)} tokens/s`] : []),
    pluralize(last.tokens, "token"),
    `prompt of ${formatNumber(usage.prompt_tokens)}, ${formatNumber(usage.prompt_tokens_details.cached_tokens)} cached`,
  ].join(" · ");
}
