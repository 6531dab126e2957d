"""The API key, failures, proxies, and servers with other settings."""

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.checkpoints import smolvlm2
from tests.support.pictures import encoded, picture
from tests.support.playground import (
    ask,
    begin_an_endless_answer,
    choose,
    copied,
    give,
    prefix_proxy,
    run_folder_job,
    sign_in,
    text_of,
)
from tests.support.server import KEY, Server, about, data_url
from tests.support.videos import encode, moving_frames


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
    page.get_by_label("Format answers").uncheck()
    page.get_by_label("API key").fill(f" {KEY} ")
    expected = server.chat("tiny", about(picture(90, 50), question="Describe this image."), 20)
    assert ask(page) == expected.choices[0].message.content
    expect(page.locator(".tile")).to_have_count(6)
    expect(page.get_by_role("alert")).to_have_count(0)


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


def test_the_page_works_under_a_proxys_prefix(blank_page, server):
    expected = text_of(server.chat("tiny", about(), 20))
    with prefix_proxy(server, "/team/vlm") as url:
        for address in (url, f"{url}/?from=chat#top"):
            page = sign_in(blank_page, address)
            assert ask(page, "What is this?") == expected
            assert f"curl {url}/v1/chat/completions " in copied(page, "curl")


@pytest.mark.slow
def test_a_servers_own_settings_and_its_end(blank_page, long_context, tmp_path):
    flags = ["--served-model-name", "tiny", "--detail", "low", "--shutdown-timeout", 1]
    with Server(tmp_path, long_context, *flags, "--max-request-bytes", 10**6) as server:
        page = sign_in(blank_page, server.url)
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
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the server")


@pytest.mark.slow
def test_a_video_and_a_second_model_behind_a_proxy(blank_page, long_context, tmp_path):
    clip = encode(moving_frames(40), container="webm", codec="libvpx")
    models = [
        {"model": str(long_context), "served_model_name": "tiny"},
        {
            "model": str(smolvlm2.save_tiny_checkpoint(tmp_path / "video")),
            "served_model_name": "video",
        },
    ]
    flags = ["--dtype", "float32", "--root-path", "/vlm"]
    with (
        Server(tmp_path, *flags, settings={"models": models}) as server,
        prefix_proxy(server, "/vlm") as url,
    ):
        page = sign_in(blank_page, url)
        choose(page, {"clip.webm": clip})
        expect(page.get_by_role("alert")).to_contain_text("Not sent")
        page.locator("#model").select_option("video")
        expect(page.locator("figcaption")).to_contain_text("64\u00d748 · 4 frames")
        expect(page.locator("video")).to_have_js_property("videoWidth", 64)
        page.get_by_label("Frames a second").fill("2")
        page.get_by_label("Max frames").fill("6")
        messages = about()
        video = {"type": "video_url", "video_url": {"url": data_url(clip)}}
        messages[0]["content"].insert(0, video | {"fps": 2, "max_frames": 6})
        expected = server.chat("video", messages, 20)
        assert ask(page, "What is this?") == text_of(expected)
        expect(page.locator("figcaption")).to_contain_text("6 frames")

        (row,) = run_folder_job(copied(page, "batch"), tmp_path, {"clip.webm": clip})
        assert row["generated_text"] == text_of(expected)
        assert row["prompt_tokens"] == expected.usage.prompt_tokens
