// Helpers for the page's elements and text.

const $ = (id) => document.getElementById(id);
const formatNumber = (value) => value.toLocaleString("en");
const pluralize = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function showMessage(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).hidden = !text;
}

async function withErrorDisplay(work) {
  showMessage("error", "");
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") showMessage("error", error.message);
  }
}
