// Draws a turn: the question with its files' names, the reasoning, the answer and its timing.

const FOLLOW_PIXELS = 40; // the list follows new text unless the user has scrolled up by more

function makeTurnView(question) {
  const view = {
    sent: element("div", { className: "sent" }),
    reasoning: element("details", { className: "reasoning" }, element("summary", {}, "Reasoning"), element("div")),
    answer: element("div", { className: "answer" }),
    note: element("div", { className: "warning" }),
    timing: element("div", { className: "timing note" }),
  };
  const asked = element("div", { className: "asked" }, view.sent, element("div", {}, question));
  const root = element("article", {}, asked, view.reasoning, view.answer, view.note, view.timing);
  return { ...view, root, timer: null, drawMs: 0 };
}

function drawSentFiles(turn) {
  const sent = usableFiles().filter((file) => file.turn === turn);
  turn.view.sent.replaceChildren(...sent.map(({ name }) => element("span", { title: name }, name)));
}

function renderAnswer({ text, isJson }) {
  if (!text || !$("is-formatted").checked) return text;
  return isJson ? renderJson(text) : renderMarkdown(text);
}

function drawTurn({ answer, view }) {
  const start = performance.now();
  const list = $("turns");
  const follows = list.scrollHeight - list.scrollTop - list.clientHeight < FOLLOW_PIXELS;
  clearTimeout(view.timer);
  view.timer = null;
  view.root.ariaBusy = String(!answer.isFinished); // a screen reader waits for the whole answer
  view.reasoning.hidden = !answer.reasoning;
  view.reasoning.lastChild.textContent = answer.reasoning.trim();
  view.answer.replaceChildren(renderAnswer(answer));
  view.note.hidden = !answer.note;
  view.note.textContent = answer.note;
  view.timing.textContent = describeTiming(answer);
  if (follows) list.scrollTop = list.scrollHeight;
  view.drawMs = performance.now() - start;
}

// Drawing takes at most a fifth of the time, so a long answer leaves the page responsive.
function drawTurnSoon(turn) {
  turn.view.timer ??= setTimeout(() => drawTurn(turn), 4 * turn.view.drawMs);
}
