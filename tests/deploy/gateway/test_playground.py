"""The playground, in headless Chromium."""

import base64
import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.pictures import encoded, picture
from tests.support.server import KEY, about

GIVE_FILE = """([kind, content]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
  data.items.add(new File([bytes], "a.png", {type: "image/png"}));
  const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
  document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[only_loopback])


@pytest.fixture
def page(browser, server):
    expect.set_options(timeout=60_000)
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url.startswith((server.url, "data:")) or problems.append(r))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("API key").press("Enter")
        page.locator("#model").select_option("tiny")
        page.get_by_label("Max tokens").fill("20")
        yield page
        assert not problems


def give(page, kind, content):
    page.evaluate(GIVE_FILE, [kind, base64.b64encode(content).decode()])


def ask(page):
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#timing")).to_contain_text("cached")
    return page.locator("#answer").text_content()


def test_images_get_a_grid_a_cost_and_an_answer(page, server):
    images = [picture(90, 50), picture(40, 120, 1), picture(64, 64, 2)]
    give(page, "drop", encoded(images[0]))
    expect(page.locator("figcaption")).to_have_text(["90\u00d750 · 7 tiles · 28 tokens"])
    expect(page.locator(".tile")).to_have_count(6)
    give(page, "paste", encoded(images[1]))
    expect(page.locator(".tile")).to_have_count(6 + 3)
    file = {"name": "c.png", "mimeType": "image/png", "buffer": encoded(images[2])}
    page.locator("#files").set_input_files(file)
    expect(page.locator(".tile")).to_have_count(6 + 3 + 9)
    page.get_by_role("button", name="Remove").first.click()
    page.locator("#detail").select_option("low")
    expect(page.locator("figcaption")).to_contain_text(["1 tile · 4 tokens"] * 2)

    messages = about(*images[1:], question="Describe this image.", detail="low")
    expected = server.chat("tiny", messages, 20)
    assert ask(page) == expected.choices[0].message.content.lstrip()
    expect(page.locator("#cost")).to_contain_text(f"takes {expected.usage.prompt_tokens} of 65,536")


def test_padding_lies_outside_the_image(page):
    page.locator("#model").select_option("phi")
    give(page, "drop", encoded(picture(640, 400)))
    expect(page.locator(".tile")).to_have_count(12)
    image, canvas = (page.locator(name).bounding_box() for name in ("svg image", ".padding"))
    assert canvas["width"] == pytest.approx(image["width"])
    assert canvas["height"] == pytest.approx(1.2 * image["height"])


def test_an_answer_shows_as_it_is_written_and_can_be_stopped(page, server):
    def never_ending(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page.route("**/chat/completions", never_ending)
    page.get_by_label("Max tokens").fill("60000")
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    server.wait_until_idle("tiny")
    assert len(page.locator("#answer").text_content()) < 30_000


def test_what_the_model_writes_is_text(page):
    markup = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"

    def forcing(route):
        forced = {"structured_outputs": {"choice": [markup]}, "max_tokens": 99}
        route.continue_(post_data=route.request.post_data_json | forced)

    page.route("**/chat/completions", forcing)
    assert ask(page) == markup
    assert page.locator("#answer *").count() == 0 and page.title() == "Foveate playground"


def test_a_bad_image_shows_the_servers_message(page):
    give(page, "drop", b"%PDF-1.7")
    expect(page.get_by_role("alert")).to_contain_text("it is a PDF")


def test_the_copied_programs_run(page, server):
    question, image = 'It\'s "$HOME" `id` \\ 猫\nJSON\n?', picture(400, 400)
    page.locator("#question").fill(question)
    give(page, "drop", encoded(image))
    expect(page.locator(".tile")).to_have_count(9)
    expected = server.chat("tiny", about(image, question=question), 20)
    # The first click leaves the question, which is then counted again. Nothing may move meanwhile.
    page.route("**/tokenize", lambda route: None)

    def run(button, *command):
        page.get_by_role("button", name=button).click()
        expect(page.locator("#copied")).to_contain_text("Copied")
        program = page.evaluate("navigator.clipboard.readText()")
        assert KEY not in program
        environment = os.environ | {"FOVEATE_API_KEY": KEY, "PYTHONUTF8": "1"}
        done = subprocess.run(command, input=program.encode(), env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    text = expected.choices[0].message.content
    assert run("Copy as Python", sys.executable, "-") == f"{text}\n"
    assert json.loads(run("Copy as curl", "sh"))["choices"][0]["message"]["content"] == text
