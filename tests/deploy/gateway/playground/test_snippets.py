"""The copied code runs, and gets the page's answer."""

import json
import sys

import pytest
from playwright.sync_api import expect

from tests.support.pdfs import text_pdf
from tests.support.pictures import encoded, picture
from tests.support.playground import ask, choose, copied, give, run_code, run_folder_job, run_job

QUESTION = '-It\'s "$HOME" `id` {name} \\ 猫 true\nJSON\n?'
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"enum": [True, None, "is true"]}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("schema", ["", json.dumps(SCHEMA)], ids=["text", "schema"])
def test_curl_and_python_repeat_a_conversation(page, schema):
    give(page, "drop", encoded(picture(400, 400)))
    ask(page, QUESTION)
    page.get_by_label("JSON schema").fill(schema)
    page.get_by_role("textbox", name="Question").fill("Why?")
    python, curl = copied(page, "Python"), copied(page, "curl")
    answer = ask(page)
    assert copied(page, "curl") == curl
    assert run_code(python, sys.executable, "-") == f"{answer}\n"
    assert json.loads(run_code(curl, "sh"))["choices"][0]["message"]["content"] == answer


def test_a_batch_command_has_each_setting_as_one_word(page, long_context):
    choose(page, {"a.pdf": text_pdf("One", "Two")})
    page.locator("#detail").select_option("low")
    page.get_by_role("textbox", name="Question").fill(QUESTION)
    fields = {"System prompt": "Be 'brief'.", "JSON schema": json.dumps(SCHEMA), "Temperature": "0"}
    for label, value in (fields | {"Pages": "1, 2", "DPI": "50"}).items():
        page.get_by_label(label).fill(value)
    code = copied(page, "batch")
    words = run_code(f"foveate() {{ printf '%s\\0' \"$@\"; }}\n{code}", "sh").split("\0")[:-1]
    assert words[:3] == ["batch", "inputs", "answers"]
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    assert json.loads(flags.pop("--json-schema")) == SCHEMA
    assert flags == {
        "--model": str(long_context),
        "--prompt": QUESTION,
        "--system-prompt": "Be 'brief'.",
        "--max-tokens": "20",
        "--temperature": "0",
        "--pages": "1, 2",
        "--dpi": "50",
        "--detail": "low",
    }


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "everywhere"])
def test_a_batch_job_on_a_folder_gets_the_pages_answer(page, tmp_path, model):
    files = {"a.pdf": text_pdf("One", "Two"), "b.png": encoded(picture(90, 50))}
    choose(page, {"a.pdf": files["a.pdf"]})
    page.locator("#model").select_option(model)
    page.locator("#detail").select_option("low")
    fields = {"System prompt": "Be brief.", "Pages": "2", "DPI": "50"}
    if model == "tiny":
        fields |= {"JSON schema": json.dumps(SCHEMA), "Max tokens": "200"}
    for label, value in fields.items():
        page.get_by_label(label).fill(value)
    answer = ask(page, QUESTION)
    row, *_ = run_folder_job(copied(page, "batch"), tmp_path, files)
    assert (row["page"], row["generated_text"]) == (2, answer)
    expect(page.locator(".timing")).to_contain_text(f"prompt of {row['prompt_tokens']},")


@pytest.mark.slow
def test_a_batch_job_repeats_a_conversation_with_an_adapter(page, tmp_path):
    choose(page, {"a.pdf": text_pdf("One", "Two"), "b.png": encoded(picture(90, 50))})
    page.locator("#model").select_option("everywhere")
    ask(page, QUESTION)
    answer = ask(page, "Why?")
    run_job(copied(page, "batch"), tmp_path)
    body = json.loads((tmp_path / "answers.jsonl").read_text())["response"]["body"]
    assert (body["model"], body["choices"][0]["message"]["content"]) == ("everywhere", answer)
