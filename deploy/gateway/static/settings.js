// Reads the settings. Whatever the user has not set is undefined, and left to the server.

const SETTING_IDS = ["detail", "max-tokens", "temperature", "system", "schema"];
let isDetailChosen = false; // until the user chooses one, the model's default is shown

const chosenDetail = () => (isDetailChosen ? $("detail").value : undefined);

function showDefaultDetail() {
  if (!isDetailChosen && chosenModel()) $("detail").value = chosenModel().detail;
}

function chosenSchema() {
  if (!fieldValue($("schema"))) return undefined;
  let schema;
  try {
    schema = JSON.parse($("schema").value);
  } catch (error) {
    throw new Error(`The JSON schema is not valid JSON: ${error.message}.`);
  }
  if (schema && typeof schema === "object" && !Array.isArray(schema)) return schema;
  throw new Error('The JSON schema must be an object, such as {"type": "object"}.');
}

function showSchemaNote() {
  let note = "The answer must match a schema. The model does not see it, so name the fields in the question too.";
  let isInvalid = false;
  try {
    chosenSchema();
  } catch (error) {
    note = error.message;
    isInvalid = true;
  }
  $("schema").setAttribute("aria-invalid", isInvalid);
  $("schema-note").classList.toggle("invalid", isInvalid);
  showMessage("schema-note", note);
}

// A number field with other text in it reads as empty, which would mean the default.
function checkSettings() {
  for (const field of document.querySelectorAll("input[type=number]")) {
    if (field.validity.badInput) throw new Error(`${field.labels[0].textContent.trim()} must be a number.`);
  }
  chosenSchema();
}
