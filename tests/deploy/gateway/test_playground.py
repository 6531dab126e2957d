"""The playground, in headless Chromium."""

import base64
import io
import json
import os
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.pdfs import text_pdf
from tests.support.pictures import encoded, picture
from tests.support.server import KEY, Server, about

GIVE_FILE = """([kind, content, text]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
  data.items.add(new File([bytes], "a.png", {type: "image/png"}));
  if (text) data.setData("text/plain", text);
  const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
  document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def blank_page(browser):
    expect.set_options(timeout=60_000)
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        own = ("http://127.0.0.1:", "data:")
        page.on("request", lambda r: r.url.startswith(own) or problems.append(r))
        yield page
        assert not problems


@pytest.fixture
def page(blank_page, server):
    return sign_in(blank_page, server)


def sign_in(page, server):
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("API key").press("Enter")
    page.locator("#model").select_option("tiny")
    page.get_by_label("Max tokens").fill("20")
    return page


def give(page, kind, content, text=""):
    page.evaluate(GIVE_FILE, [kind, base64.b64encode(content).decode(), text])


def choose(page, files):
    listed = [{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()]
    page.locator("#files").set_input_files(listed)


def begin_an_endless_answer(page):
    def never_ending(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page.route("**/chat/completions", never_ending)
    page.get_by_label("Max tokens").fill("60000")
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#answer")).not_to_be_empty()


def shown_pixels(page, number=0):
    """A screenshot of an attached image, without the grid."""
    page.add_style_tag(content="svg g { display: none }")
    return Image.open(io.BytesIO(page.locator("svg image").nth(number).screenshot()))


def difference(first, second):
    """The mean difference of two pictures' colours, from 0 to 255, ignoring fine noise."""
    small = [image.convert("RGB").resize((9, 7), Image.Resampling.BOX) for image in (first, second)]
    return np.abs(np.array(small[0], int) - np.array(small[1], int)).mean()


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
    begin_an_endless_answer(page)
    page.get_by_role("button", name="Stop").click()
    server.wait_until_idle("tiny")
    assert len(page.locator("#answer").text_content()) < 30_000
    expect(page.get_by_text("Stopped: this answer is incomplete")).to_be_visible()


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
    expect(page.get_by_role("alert")).to_contain_text("the PDF is damaged")


def test_a_document_shows_its_first_page_and_the_next_file_its_own_size(page):
    give(page, "drop", text_pdf("One", "Two"))
    give(page, "drop", encoded(picture(123, 45)))
    expect(page.locator("figcaption").first).to_contain_text("First of 2 pages")
    expect(page.locator("figcaption").nth(1)).to_contain_text("123")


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


def test_damaged_files_are_named_and_left_out(page, server):
    good = picture(90, 50)
    # The first has a good header, so only decoding finds its fault.
    bad = {"cut.png": encoded(good)[:2000], "notes.jpg": b"Not an image.", "empty.png": b""}
    choose(page, bad)
    expect(page.get_by_role("alert")).to_contain_text(list(bad))
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#error")).to_contain_text("No attached file can be used")

    choose(page, {"good.png": encoded(good)})
    expected = server.chat("tiny", about(good, question="Describe this image."), 20)
    assert ask(page) == expected.choices[0].message.content.lstrip()
    for name in bad:
        page.locator("figure", has_text=name).get_by_role("button", name="Remove").click()
    expect(page.locator("figure")).to_contain_text(["good.png"])
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_text("Out of date")).to_have_count(0)


def test_a_wrong_key_is_named_and_the_right_one_answers(blank_page, server):
    page = blank_page
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    choose(page, {"early.png": encoded(picture(90, 50))})
    for wrong in ("sk-wrong", "ключ"):
        page.get_by_label("API key").fill(wrong)
        expect(page.get_by_role("alert")).to_contain_text("The API key is wrong")
        page.get_by_role("button", name="Ask").click()
        expect(page.get_by_role("alert")).to_contain_text("The API key is wrong")
    page.get_by_label("Max tokens").fill("20")
    page.get_by_label("API key").fill(f" {KEY} ")
    expected = server.chat("tiny", about(picture(90, 50), question="Describe this image."), 20)
    assert ask(page) == expected.choices[0].message.content.lstrip()
    expect(page.locator(".tile")).to_have_count(6)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_settings_that_the_user_left_alone_are_not_sent(page):
    give(page, "drop", encoded(picture(90, 50)))
    expect(page.locator(".tile")).to_have_count(6)
    page.get_by_label("Max tokens").clear()
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Ask").click()
    body = sent.value.post_data_json
    assert body.keys() == {"model", "messages", "stream", "stream_options"}
    assert body["messages"][0]["content"][0]["image_url"].keys() == {"url"}


def test_an_answer_is_marked_once_its_inputs_change(page):
    give(page, "drop", encoded(picture(90, 50)))
    ask(page)
    note = page.get_by_text("Out of date")
    for label, value, name in [("Question", "Why?", "question"), ("Temperature", "1", "settings")]:
        field = page.locator("label", has_text=label).locator("input, textarea")
        before = field.input_value()
        field.fill(value)
        expect(note).to_contain_text(name)
        field.fill(before)
        expect(note).to_have_count(0)
    give(page, "drop", encoded(picture(64, 64)))
    expect(note).to_contain_text("the images changed")
    ask(page)
    expect(note).to_have_count(0)
    page.get_by_role("button", name="Remove").first.click()
    page.locator("#model").select_option("phi")
    expect(note).to_contain_text("the images and the model changed")


def test_previews_show_formats_that_a_browser_cannot(page):
    image, heic = picture(180, 140), io.BytesIO()
    pillow_heif.from_pillow(image).save(heic, quality=90)
    turned = encoded(image.transpose(Image.Transpose.ROTATE_90), "TIFF", tiffinfo={274: 6})
    choose(page, {"a.heic": heic.getvalue(), "b.tiff": turned})
    expect(page.locator("figcaption")).to_contain_text(["180\u00d7140"] * 2)
    for number in range(2):
        assert difference(shown_pixels(page, number), image) < 8


@pytest.mark.parametrize(("columns", "rows"), [(32, 24), (160, 120)])
def test_a_grid_of_many_cells_leaves_the_image_visible(page, columns, rows):
    def as_one_dense_grid(route):
        counted = route.fetch().json()
        grid = {"rows": rows, "columns": columns, "width": 1, "height": 1}
        counted["images"][0] |= {"tiles": 1, "tokens": rows * columns, "grids": [grid]}
        route.fulfill(json=counted)

    page.route("**/tokenize", as_one_dense_grid)
    image = Image.new("RGB", (640, 480), (40, 60, 160))
    give(page, "drop", encoded(image))
    expect(page.locator("figcaption")).to_contain_text(f"{rows * columns:,} tokens")
    with_grid = Image.open(io.BytesIO(page.locator("svg image").screenshot()))
    assert 1 < difference(with_grid, image) < 16
    expect(page.locator("figcaption")).to_contain_text(f"{columns}\u00d7{rows} cells")


def test_a_failed_connection_is_explained_and_blames_no_file(page):
    page.route("**/*", lambda route: route.abort("connectionrefused"))
    give(page, "drop", encoded(picture(90, 50)))
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the server")
    page.route("**/*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("alert")).to_contain_text("The server is not available")
    page.unroute_all()
    ask(page)
    expect(page.locator(".tile")).to_have_count(6)


def test_pasted_text_arrives_with_its_image(page):
    question, content = page.locator("#question"), encoded(picture(90, 50))
    page.evaluate(
        """async (bytes) => {
          const image = new Blob([new Uint8Array(bytes)], {type: "image/png"});
          const item = new ClipboardItem({"image/png": image, "text/plain": "red"});
          await navigator.clipboard.write([item]);
        }""",
        list(content),
    )
    question.fill("Is it ?")
    question.press("ArrowLeft")
    question.press("Control+V")
    expect(question).to_have_value("Is it red?")
    expect(page.locator(".tile")).to_have_count(6)

    question.blur()
    give(page, "paste", content, "Why?")
    give(page, "paste", content, "/home/user/a.png")  # as a file manager copies a file
    expect(page.locator("figure")).to_have_count(3)
    expect(question).to_have_value("Is it red?\nWhy?")


def test_the_grid_is_that_of_the_answer_when_max_tokens_takes_room(page, server):
    image = picture(90, 50)
    messages = about(image, question="Describe this image.")
    room = 2**16 - server.chat("tiny", messages, 1).usage.prompt_tokens
    give(page, "drop", encoded(image))
    expect(page.locator(".tile")).to_have_count(6)
    page.get_by_label("Max tokens").fill(str(room + 1))
    page.get_by_label("Max tokens").blur()
    expect(page.locator("#cost")).to_contain_text("The detail was reduced")
    one_token = {"structured_outputs": {"choice": ["a"]}}
    used = server.chat("tiny", messages, room + 1, one_token).usage.prompt_tokens
    expect(page.locator("#cost")).to_contain_text(f"takes {used} of")


@pytest.mark.slow
def test_a_servers_own_settings_and_its_end(blank_page, long_context, tmp_path):
    flags = ["--served-model-name", "tiny", "--detail", "low", "--shutdown-timeout", 1]
    with Server(tmp_path, long_context, *flags, "--max-request-bytes", 10**6) as server:
        page = sign_in(blank_page, server)
        (large := tmp_path / "large.bmp").write_bytes(encoded(Image.new("L", (6000, 6000)), "BMP"))
        page.locator("#files").set_input_files(large)
        expect(page.get_by_role("alert")).to_contain_text("large.bmp: The body is over the limit")
        page.get_by_role("button", name="Remove").click()
        give(page, "drop", encoded(picture(90, 50)))
        expect(page.locator("figcaption")).to_contain_text("1 tile · 4 tokens")
        expect(page.locator("#detail")).to_have_value("low")
        page.locator("#detail").select_option("auto")
        expect(page.locator("figcaption")).to_contain_text("7 tiles")
        begin_an_endless_answer(page)
    expect(page.get_by_text("Interrupted: this answer is incomplete")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("server")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the server")
