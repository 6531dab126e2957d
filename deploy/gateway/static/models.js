// The server's models. A LoRA adapter is a model whose card has a `parent`.

let models = new Map(); // the cards from /v1/models, by name

const chosenModel = () => models.get($("model").value);

async function listModels(signal) {
  const { data } = await callForJson("/v1/models", undefined, signal);
  if (JSON.stringify(data.map(({ id }) => id)) !== JSON.stringify([...models.keys()])) {
    const chosen = $("model").value;
    const label = ({ id, parent }) => (parent ? `${id} (LoRA on ${parent})` : id);
    $("model").replaceChildren(...data.map((card) => new Option(label(card), card.id, false, card.id === chosen)));
  }
  models = new Map(data.map((card) => [card.id, card]));
  showDefaultDetail();
}
