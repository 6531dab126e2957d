// The turns of the conversation, and the actions on them: ask, retry, edit and start over.

const turns = []; // each has a `question`, an `answer` and a `view`
let chatController = null; // the AbortController of the request in flight

const typedQuestion = () => fieldValue($("question")) ?? "";
const hasNewInput = () => Boolean(typedQuestion()) || usableFiles().some((file) => !file.turn);

// The turns that Ask would send. With nothing new to ask, those that Retry would send.
function upcomingTurns() {
  return hasNewInput() && !chatController ? [...turns, { question: typedQuestion() }] : [...turns];
}

function currentInputs() {
  const sent = usableFiles().filter((file) => file.turn);
  return {
    "the files": JSON.stringify(sent.map(({ id, options }) => [id, Object.entries(options).filter(([, v]) => v)])),
    "the model": $("model").value,
    "the settings": JSON.stringify(SETTING_IDS.map((id) => $(id).value)),
  };
}

function markOutdated() {
  turns.forEach(drawSentFiles);
  const inputs = turns.at(-1)?.answer.inputs ?? {};
  const current = currentInputs();
  const changed = Object.keys(inputs).filter((name) => inputs[name] !== current[name]);
  const message = `Out of date: ${formatList(changed)} changed after the last answer. Retry redoes it.`;
  showMessage("outdated", changed.length ? message : "");
}

function showActions() {
  const actions = [$("retry"), $("edit"), $("restart")];
  const isDisabled = Boolean(chatController) || !turns.length;
  // A disabled button would lose the keyboard's place. A text field would open a phone's keyboard.
  if (isDisabled && actions.includes(document.activeElement)) $("send").focus();
  for (const button of actions) button.disabled = isDisabled;
  $("send").textContent = chatController ? "Stop" : "Ask";
  $("question").placeholder = turns.length ? "Ask a follow-up question" : "";
  markOutdated();
}

// Removes the turns from `index` on. Their files stay attached, and go with the next question.
function takeBack(index) {
  const removed = turns.splice(index);
  for (const { view } of removed) view.root.remove();
  for (const file of files.filter(({ turn }) => removed.includes(turn))) file.turn = null;
  $("question").value = [removed[0].question, typedQuestion()].filter(Boolean).join("\n");
}

// Answers the last turn. If no text arrives, the conversation returns to how it was.
async function answerLastTurn() {
  const turn = turns.at(-1);
  const previous = turn.answer;
  const answer = newAnswer();
  const added = [];
  turn.answer = answer;
  chatController = new AbortController();
  const { signal } = chatController;
  showActions();
  drawTurn(turn);
  $("turns").scrollTop = $("turns").scrollHeight;
  try {
    await prepareRequest(signal);
    if (!turn.question && !filesByTurn(turns).at(-1).length) throw new Error("Write a question, or attach a file.");
    added.push(...usableFiles().filter((file) => !file.turn));
    for (const file of added) file.turn = turn;
    answer.inputs = currentInputs();
    markOutdated();
    await streamAnswer(answer, chatRequest(turns), signal, () => drawTurnSoon(turn));
  } catch (error) {
    if (answer.text || answer.reasoning) {
      answer.note = `${signal.aborted ? "Stopped" : "Interrupted"}: this answer is incomplete.`;
    } else if (previous) {
      turn.answer = previous;
      for (const file of added) file.turn = null;
    } else takeBack(turns.length - 1);
    throw error;
  } finally {
    answer.isFinished = true;
    chatController = null;
    showActions();
    drawTurn(turn);
    recount().catch(() => {}); // the answer has reported the same errors
  }
}

async function ask() {
  const question = typedQuestion();
  turns.push({ question, answer: null, view: makeTurnView(question) });
  $("turns").append(turns.at(-1).view.root);
  $("question").value = "";
  await answerLastTurn();
}

async function editFrom(index) {
  takeBack(index);
  $("question").focus();
  showActions();
  await recount();
}
