"""Attached images and documents: their previews, grids and token counts."""

import io
import re

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.pdfs import text_pdf
from tests.support.pictures import encoded, picture
from tests.support.playground import ask, choose, give, text_of
from tests.support.server import about, data_url
from tests.support.videos import encode, moving_frames


def shown_pixels(page, number=0):
    """A screenshot of an attached image, without the grid."""
    page.add_style_tag(content="svg g { display: none }")
    return Image.open(io.BytesIO(page.locator("svg image").nth(number).screenshot()))


def difference(first, second):
    """The mean difference of two pictures' colours, from 0 to 255, ignoring fine noise."""
    small = [image.convert("RGB").resize((9, 7), Image.Resampling.BOX) for image in (first, second)]
    return np.abs(np.array(small[0], int) - np.array(small[1], int)).mean()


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
    assert ask(page) == expected.choices[0].message.content
    expect(page.locator("#cost")).to_contain_text(f"takes {expected.usage.prompt_tokens} of 65,536")


def test_padding_lies_outside_the_image(page):
    page.locator("#model").select_option("phi")
    give(page, "drop", encoded(picture(640, 400)))
    expect(page.locator(".tile")).to_have_count(12)
    image, canvas = (page.locator(name).bounding_box() for name in ("svg image", ".padding"))
    assert canvas["width"] == pytest.approx(image["width"])
    assert canvas["height"] == pytest.approx(1.2 * image["height"])


def test_a_bad_image_shows_the_servers_message(page):
    give(page, "drop", b"%PDF-1.7")
    expect(page.get_by_role("alert")).to_contain_text("the PDF is damaged")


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
    assert ask(page) == expected.choices[0].message.content
    for name in bad:
        page.locator(".file", has_text=name).get_by_role("button", name="Remove").click()
    expect(page.locator(".file")).to_contain_text(["good.png"])
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_text("Out of date")).to_have_count(0)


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
    expect(page.locator(".file")).to_have_count(3)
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


def test_a_documents_chosen_pages_are_shown_and_sent(page, server):
    document, image = text_pdf("One", "Two", "Three", "Four"), picture(123, 45)
    captions = page.locator("figcaption")
    choose(page, {"report": document, "b.png": encoded(image)})
    expect(captions).to_contain_text(["Page 1", "Page 2", "Page 3", "Page 4", "123\u00d745"])
    page.get_by_label("Pages").fill("two")
    page.get_by_label("Pages").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("pages must be like")
    page.get_by_label("Pages").fill("4-, 2")
    page.get_by_label("DPI").fill("36")
    page.get_by_label("DPI").press("Enter")
    # A page is 200 by 100 points.
    expect(captions).to_contain_text(
        ["Page 2 · 100\u00d750", "Page 4 · 100\u00d750", "123\u00d745"]
    )
    messages = about(data_url(document), image, question="Describe this image.")
    messages[0]["content"][0] |= {"pages": "2,4", "dpi": 36}
    assert ask(page) == text_of(server.chat("tiny", messages, 20))


def test_a_model_without_video_leaves_one_out(page):
    choose(page, {"clip.mp4": encode(moving_frames(4))})
    expect(page.get_by_role("alert")).to_contain_text(re.compile("Not sent.*clip.mp4.*video"))
