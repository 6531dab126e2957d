// The attached files. The server decodes each one alone, so a bad file is named and left out.

const MAX_FILE_BYTES = 2 ** 28; // a browser cannot hold much more in one string
const FILE_STATUSES = [400, 408, 413, 500]; // of the errors that a file can cause
const images = [];
let nextImageId = 0;
let countController = null; // the AbortController of the count in flight

const usableImages = () => images.filter((image) => !image.problem);

function addImages(files) {
  for (const file of files) {
    const image = {
      id: nextImageId++,
      file,
      name: file.name,
      url: null, // the file, as a data URL
      preview: null, // an Image of what the server decoded
      pages: 1, // of a document; the preview and the size are those of the first
      size: null, // from /tokenize
      problem: null, // why it cannot be sent
      checkedFor: null, // the model that `preview` and `problem` are from
      controller: new AbortController(),
      figure: element("figure"),
    };
    images.push(image);
    $("images").append(image.figure);
    drawImage(image);
  }
}

function removeImage(image) {
  image.controller.abort();
  image.figure.remove();
  images.splice(images.indexOf(image), 1);
  withErrorDisplay(measure);
}

function drawImage(image) {
  const { figure, name, problem, preview, size } = image;
  if (!figure.firstChild) { // made once, so that a redraw cannot swallow a click
    const label = element("span", { className: "name", title: name }, name);
    const remove = element("button", { onclick: () => removeImage(image) }, "Remove");
    figure.append(element("div", { className: "title" }, label, remove));
  }
  while (figure.children[1]) figure.children[1].remove();
  figure.classList.toggle("refused", Boolean(problem));
  if (problem) figure.append(element("p", { role: "alert" }, `Not sent. ${problem}`));
  else if (!preview) figure.append(element("p", { className: "waiting" }, "Waiting for the server…"));
  else {
    const page = image.pages > 1 ? `First of ${image.pages} pages. ` : "";
    figure.append(drawPicture(image), element("figcaption", {}, page + (size ? describeSize(size) : "")));
  }
}

function readFile(file) {
  return new Promise((resolve, reject) => {
    const refuse = (reason) => reject(new ServerError(400, `Cannot read ${file.name}: ${reason}`));
    if (!file.size) return refuse("it is empty, or a folder.");
    if (file.size > MAX_FILE_BYTES) return refuse("it is too large for this page.");
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => refuse("it is a folder, or it has been moved.");
    reader.readAsDataURL(file);
  });
}

// Throws if the fault is not the file's, such as a wrong key. The file is then checked again later.
async function checkImage(image, model) {
  try {
    image.url ??= await readFile(image.file);
    const body = { model, messages: messages([image], $("question").defaultValue), return_previews: true };
    const { previews } = await callForJson("/tokenize", body, image.controller.signal);
    const preview = element("img", { src: previews[0] });
    await new Promise((resolve) => (preview.onload = preview.onerror = resolve));
    image.preview = preview;
    image.pages = previews.length;
    image.problem = null;
  } catch (error) {
    if (image.controller.signal.aborted) return;
    if (!FILE_STATUSES.includes(error.status)) throw error;
    const message = error.message.replace("the data URL's image", () => image.name);
    image.problem = message.includes(image.name) ? message : `${image.name}: ${message}`;
  }
  image.checkedFor = model;
  drawImage(image);
}

// One file at a time, which keeps a large drop from filling the server's queue.
let lastCheck = Promise.resolve();

function checkImages() {
  const checkAll = async () => {
    const isUnchecked = (image) => image.checkedFor !== $("model").value;
    for (let image; (image = images.find(isUnchecked)); ) await checkImage(image, $("model").value);
  };
  lastCheck = lastCheck.then(checkAll, checkAll);
  return lastCheck;
}

async function measure() {
  for (const image of images.filter(({ size }) => size)) {
    image.size = null;
    drawImage(image);
  }
  $("cost").textContent = "";
  await recount();
}

// Keeps the old counts until the new ones arrive. Clearing them when the question loses focus
// would move the button that is being clicked.
async function recount() {
  countController?.abort();
  countController = new AbortController();
  const { signal } = countController;
  markAnswer();
  if (!models.size) await listModels(signal);
  await checkImages();
  markAnswer();
  const counted = usableImages();
  if (!counted.length) return;
  const { model, messages, max_tokens } = request();
  const prompt = await callForJson("/tokenize", { model, messages, max_tokens }, signal);
  let index = 0;
  for (const image of counted) {
    image.size = prompt.images[index] ?? null;
    index += image.pages;
    drawImage(image);
  }
  $("cost").textContent =
    `The prompt takes ${formatNumber(prompt.count)} of ${pluralize(prompt.max_model_len, "token")}, ` +
    `${formatNumber(prompt.image_tokens)} of them for images.` +
    (prompt.detail_reduced ? " The detail was reduced to fit." : "");
}
