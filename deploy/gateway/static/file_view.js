// Draws an attached file: its name, its options, and its pages or its video.

const PAGES_FIELD = { name: "pages", label: "Pages", type: "text", placeholder: "all, or 1-3,7" };
const OPTION_FIELDS = {
  image: [],
  tiff: [PAGES_FIELD],
  pdf: [PAGES_FIELD, { name: "dpi", label: "DPI", type: "number", min: 1 }],
  video: [
    { name: "fps", label: "Frames a second", type: "number", min: 0, step: "any" },
    { name: "max_frames", label: "Max frames", type: "number", min: 1 },
  ],
};

// The controls are made once, so that a redraw cannot swallow a click or take the focus.
function makeFileView(file) {
  const name = element("span", { className: "name", title: file.name }, file.name);
  const remove = element("button", { className: "small", ariaLabel: `Remove ${file.name}` }, "Remove");
  remove.onclick = () => removeFile(file);
  const title = element("div", { className: "title" }, name, remove);
  const options = element("div", { className: "fields" });
  const content = element("div");
  return { figure: element("div", { className: "file" }, title, options, content), options, content, player: null };
}

function removeFileView({ figure, player }) {
  if (figure.contains(document.activeElement)) $("drop").focus();
  if (player) URL.revokeObjectURL(player.src);
  figure.remove();
}

function optionField(file, { name, label, ...properties }) {
  const field = element("input", { placeholder: "default", ...properties });
  field.onchange = () => setFileOption(file, name, fieldValue(field));
  return element("label", {}, label, field);
}

// The first `count` pages that text such as "1-3,7,10-" selects, in the document's order.
function pageNumbers(count, selection = "1-") {
  const numbers = selection.split(",").flatMap((range) => {
    const [start, end = start] = range.split("-").map((part) => part.trim());
    const first = Number(start || 1);
    return Array.from({ length: end ? Math.min(count, end - first + 1) : count }, (_, n) => first + n);
  });
  return [...new Set(numbers)].sort((a, b) => a - b).slice(0, count);
}

function drawPages({ name, kind, options, previews, sizes }) {
  const isDocument = kind === "pdf" || previews.length > 1 || options.pages;
  const numbers = pageNumbers(previews.length, options.pages);
  const pages = previews.map((preview, index) => {
    const page = isDocument ? `Page ${numbers[index]}` : "";
    const caption = [page, sizes[index] && describeSize(sizes[index])].filter(Boolean).join(" · ");
    const picture = drawPicture(`${name} ${page}`.trim(), preview, sizes[index]);
    return element("figure", {}, picture, element("figcaption", {}, caption));
  });
  return element("div", { className: "pages" }, ...pages);
}

// The browser plays the file itself. The server reads more formats than a browser does.
function drawVideo({ name, source, sizes: [size], view }) {
  if (!view.player) {
    view.player = element("video", { src: URL.createObjectURL(source), ariaLabel: name, controls: true, muted: true });
    const notice = element("p", { className: "placeholder" }, "This browser cannot play the video. The server can read it.");
    view.player.onerror = () => view.player.replaceWith(notice);
    view.video = element("figure", {}, view.player, element("figcaption"));
  }
  view.video.lastChild.textContent = size
    ? `${size.width}×${size.height} · ${pluralize(size.frames, "frame")} · ${pluralize(size.tokens, "token")}`
    : "";
  return view.video;
}

function drawContent(file) {
  if (file.problem) return element("p", { role: "alert" }, `Not sent. ${file.problem}`);
  if (!file.previews) return element("p", { className: "placeholder" }, "Waiting for the server…");
  return file.kind === "video" ? drawVideo(file) : drawPages(file);
}

function drawFile(file) {
  const { figure, options, content } = file.view;
  if (file.kind && !options.firstChild) {
    options.append(...OPTION_FIELDS[file.kind].map((field) => optionField(file, field)));
  }
  figure.classList.toggle("refused", Boolean(file.problem));
  figure.classList.toggle("wide", Boolean(options.firstChild));
  const drawn = drawContent(file);
  if (content.firstChild !== drawn) content.replaceChildren(drawn);
}
