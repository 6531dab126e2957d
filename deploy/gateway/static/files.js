// The attached files. The server opens each one alone, so a bad file is named and left out.

const MAX_FILE_BYTES = 2 ** 28; // a browser cannot hold much more in one string
const FILE_STATUSES = [400, 408, 413, 500]; // of the errors that a file can cause
const VIDEO_ENDINGS = "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg ogv webm wmv".split(" ").map((end) => `.${end}`);
const files = [];
let nextFileId = 0;

const usableFiles = () => files.filter((file) => !file.problem);

function addFiles(sources) {
  for (const source of sources) {
    const file = {
      id: nextFileId++,
      source,
      name: source.name,
      kind: null, // image, pdf, tiff or video, once it is read
      url: null, // the content, as a data URL
      options: {}, // fields of its part, such as `pages` and `fps`
      previews: null, // an Image for each page that the server decoded; none for a video
      sizes: [], // from /tokenize: one for each page, or for the video
      problem: null, // why it cannot be sent
      checkedFor: null, // the model and options that `previews` and `problem` are from
      turn: null, // the one that it was sent with
      controller: new AbortController(),
    };
    file.view = makeFileView(file);
    files.push(file);
    $("attached").append(file.view.figure);
    drawFile(file);
  }
}

function removeFile(file) {
  file.controller.abort();
  removeFileView(file.view);
  files.splice(files.indexOf(file), 1);
  withErrorDisplay(measure);
}

function setFileOption(file, name, value) {
  file.options = { ...file.options, [name]: value };
  withErrorDisplay(recount);
}

function readFile(source) {
  return new Promise((resolve, reject) => {
    const refuse = (reason) => reject(new ServerError(400, `Cannot read ${source.name}: ${reason}`));
    if (!source.size) return refuse("it is empty, or a folder.");
    if (source.size > MAX_FILE_BYTES) return refuse("it is too large for this page.");
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => refuse("it is a folder, or it has been moved.");
    reader.readAsDataURL(source);
  });
}

async function kindOf(source) {
  const start = await source.slice(0, 1024).text();
  if (/^(II[*+]\0|MM\0[*+])/.test(start)) return "tiff";
  if (/^\s*%PDF-/.test(start) || source.type === "application/pdf") return "pdf";
  const hasVideoName = VIDEO_ENDINGS.some((ending) => source.name.toLowerCase().endsWith(ending));
  return hasVideoName || source.type.startsWith("video/") ? "video" : "image";
}

function loadPreview(src) {
  const preview = element("img", { src });
  return new Promise((resolve) => (preview.onload = preview.onerror = () => resolve(preview)));
}

const checkKey = (file) => JSON.stringify([$("model").value, file.options]);

// Throws if the fault is not the file's, such as a wrong key. The file is then checked again later.
async function checkFile(file) {
  const key = checkKey(file);
  try {
    file.url ??= await readFile(file.source);
    file.kind ??= await kindOf(file.source);
    const messages = [userMessage([file], $("question").defaultValue)];
    const body = { model: $("model").value, messages, return_previews: true };
    const { previews } = await callForJson("/tokenize", body, file.controller.signal);
    file.previews = await Promise.all(previews.map(loadPreview));
    file.problem = null;
  } catch (error) {
    if (file.controller.signal.aborted) return;
    if (!FILE_STATUSES.includes(error.status)) throw error;
    const message = error.message.replace(/the data URL's (image|video)/i, () => file.name);
    file.problem = message.includes(file.name) ? message : `${file.name}: ${message}`;
  }
  file.checkedFor = key;
  file.sizes = [];
  drawFile(file);
}

// One file at a time, which keeps a large drop from filling the server's queue.
let lastCheck = Promise.resolve();

function checkFiles() {
  const checkAll = async () => {
    const isUnchecked = (file) => file.checkedFor !== checkKey(file);
    for (let file; (file = files.find(isUnchecked)); ) await checkFile(file);
  };
  lastCheck = lastCheck.then(checkAll, checkAll);
  return lastCheck;
}
