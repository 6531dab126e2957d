// Draws an image's preview under the grids that /tokenize reports.

const MAX_TILES_A_SIDE = 12; // a grid with more gets faint lines, so that the image stays visible
const MAX_LINES_A_SIDE = 48; // beyond this, lines are left out at even steps

const longSide = (grid) => Math.max(grid.rows, grid.columns);
const isDense = (grid) => longSide(grid) > MAX_TILES_A_SIDE;
const lineStep = (grid) => Math.ceil(longSide(grid) / MAX_LINES_A_SIDE);

function svgElement(name, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

// The image's centre is the origin. A grid extends beyond the image where the model pads it.
function centred(width, height) {
  return { x: -width / 2, y: -height / 2, width, height };
}

function drawTiles(grid, box) {
  const width = box.width / grid.columns;
  const height = box.height / grid.rows;
  return Array.from({ length: grid.rows * grid.columns }, (_, n) => {
    const row = Math.floor(n / grid.columns);
    const column = n % grid.columns;
    const corner = { x: box.x + column * width, y: box.y + row * height };
    return svgElement("rect", { class: "tile", width, height, ...corner });
  });
}

function drawCells(grid, box) {
  const step = lineStep(grid);
  const fractions = (count) =>
    Array.from({ length: Math.ceil(count / step) + 1 }, (_, n) => Math.min(1, (n * step) / count));
  const lines = [
    ...fractions(grid.columns).map((part) => `M${box.x + part * box.width} ${box.y}v${box.height}`),
    ...fractions(grid.rows).map((part) => `M${box.x} ${box.y + part * box.height}h${box.width}`),
  ];
  return [svgElement("path", { class: "cells", d: lines.join("") })];
}

function drawGrid(grid, size, index) {
  const box = centred(grid.width * size.width, grid.height * size.height);
  const classes = `${index ? "second" : "first"}${isDense(grid) ? " dense" : ""}`;
  return svgElement("g", { class: classes }, ...(isDense(grid) ? drawCells : drawTiles)(grid, box));
}

// `size` is null until the image is counted, and always on the transformers backend.
function drawPicture(name, preview, size) {
  const { width, height, grids = [] } = size ?? preview;
  const extent = (side) => Math.max(1, ...grids.map((grid) => grid[side]));
  const canvas = centred(width * extent("width"), height * extent("height"));
  return svgElement(
    "svg",
    { viewBox: Object.values(canvas).join(" "), role: "img", "aria-label": name },
    svgElement("rect", { class: "padding", ...canvas }),
    svgElement("image", { href: preview.src, preserveAspectRatio: "none", ...centred(width, height) }),
    ...grids.map((grid, n) => drawGrid(grid, size, n)),
  );
}

function describeSize({ width, height, tiles, tokens, grids }) {
  const dense = grids.find(isDense);
  const hasCells = dense && dense.rows * dense.columns > tiles;
  return [
    `${width}×${height}`,
    hasCells ? `${dense.columns}×${dense.rows} cells` : pluralize(tiles, "tile"),
    pluralize(tokens, "token"),
    ...(dense && lineStep(dense) > 1 ? [`a line every ${lineStep(dense)} cells`] : []),
  ].join(" · ");
}
