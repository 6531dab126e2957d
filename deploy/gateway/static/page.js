// Helpers for the page's elements and text.

const $ = (id) => document.getElementById(id);
const formatNumber = (value) => value.toLocaleString("en");
const pluralize = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatList = (items) => new Intl.ListFormat("en").format(items);

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

// Undefined if the field is empty, so that JSON.stringify leaves it out.
function fieldValue(field) {
  if (!field.value.trim()) return undefined;
  return field.type === "number" ? Number(field.value) : field.value;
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
    if (error.name === "AbortError") return;
    showMessage("error", error.message);
    $("error").scrollIntoView({ block: "nearest" });
  }
}
