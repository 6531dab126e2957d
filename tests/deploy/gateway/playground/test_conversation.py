"""Turns, settings, two models, the keyboard and a phone."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.pdfs import text_pdf
from tests.support.pictures import encoded, picture
from tests.support.playground import (
    ask,
    begin_an_endless_answer,
    choose,
    copied,
    give,
    last_answer,
    press,
    text_of,
)
from tests.support.server import about

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "kind": {"enum": ["a_b_", "*c*"]}},
    "required": ["ok", "kind"],
    "additionalProperties": False,
}


def test_a_follow_up_sends_the_history_with_each_file_in_its_turn(page, server):
    first, second = picture(90, 50), picture(40, 120, 1)
    page.get_by_label("System prompt").fill("Be brief.")
    messages = [{"role": "system", "content": "Be brief."}]
    for images, question in [([first], "What?"), ([], "Why?"), ([second], "And this?")]:
        for image in images:
            give(page, "drop", encoded(image))
        messages += about(*images, question=question)
        expected = server.chat("tiny", messages, 20)
        assert ask(page, question) == text_of(expected)
        timing = page.locator(".timing").last
        expect(timing).to_contain_text(f"prompt of {expected.usage.prompt_tokens},")
        messages.append({"role": "assistant", "content": text_of(expected)})
    expect(page.locator(".sent")).to_have_text(["a.png", "", "a.png"])

    question = page.get_by_role("textbox", name="Question")
    page.get_by_role("button", name="Edit").click()
    expect(question).to_have_value("And this?")
    edited = [*messages[:-2], *about(second, question="Or this?")]
    assert ask(page, "Or this?") == text_of(server.chat("tiny", edited, 20))
    page.get_by_role("button", name="Start over").click()
    expect(question).to_have_value("What?")
    restarted = [messages[0], *about(first, second, question="What?")]
    assert ask(page) == text_of(server.chat("tiny", restarted, 20))
    expect(page.locator("article")).to_have_count(1)


def test_retry_answers_with_another_model_or_an_adapter(page, server):
    image = picture(90, 50)
    give(page, "drop", encoded(image))
    answers = {ask(page, "What is this?")}
    for model, label in [("everywhere", "everywhere (LoRA on tiny)"), ("phi", "phi")]:
        page.locator("#model").select_option(label=label)
        answers.add(answer := press(page, "Retry"))
        assert answer == text_of(server.chat(model, about(image), 20))
        expect(page.locator(".timing")).to_contain_text(f"{model} · ")
    assert len(answers) == 3


def test_a_refused_request_loses_neither_the_question_nor_the_last_answer(page):
    answer = ask(page, "One")
    page.get_by_label("Temperature").fill("-1")
    page.get_by_role("textbox", name="Question").fill("Two")
    for button in ("Ask", "Retry"):
        with page.expect_response("**/chat/completions"):
            page.get_by_role("button", name=button).click()
        expect(page.get_by_role("alert")).to_contain_text("temperature")
        expect(page.get_by_role("textbox", name="Question")).to_have_value("Two")
        assert page.locator(".answer").all_text_contents() == [answer]


def test_a_schema_is_checked_and_shapes_the_answer(page):
    for wrong, message in [('{"type": ', "not valid JSON"), ("[]", "must be an object")]:
        page.get_by_label("JSON schema").fill(wrong)
        expect(page.locator("#schema-note")).to_contain_text(message)
        page.get_by_role("button", name="Ask").click()
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.get_by_label("JSON schema").fill(json.dumps(SCHEMA))
    page.get_by_label("Max tokens").fill("300")
    written = json.loads(ask(page))
    assert written.keys() == {"ok", "kind"}
    page.get_by_label("Format answers").check()
    assert last_answer(page).text_content() == json.dumps(written, indent=2)


def test_an_answer_is_marked_once_its_inputs_change(page):
    give(page, "drop", encoded(picture(90, 50)))
    ask(page)
    note = page.get_by_text("Out of date")
    for label, value in [("System prompt", "Be brief."), ("Temperature", "1")]:
        page.get_by_label(label).fill(value)
        expect(note).to_contain_text("the settings changed")
        page.get_by_label(label).clear()
        expect(note).to_have_count(0)
    give(page, "drop", encoded(picture(64, 64)))
    page.get_by_role("button", name="Remove").first.click()
    page.locator("#model").select_option("phi")
    expect(note).to_contain_text("the files and the model changed")
    press(page, "Retry")
    expect(note).to_have_count(0)
    expect(page.locator(".sent")).to_have_text("a.png")


def test_an_answer_shows_as_it_is_written_and_can_be_stopped(page, server):
    begin_an_endless_answer(page)
    page.get_by_role("button", name="Stop").click()
    server.wait_until_idle("tiny")
    assert len(last_answer(page).text_content()) < 30_000
    expect(page.get_by_text("Stopped: this answer is incomplete")).to_be_visible()


def test_settings_that_the_user_left_alone_are_not_sent(page):
    give(page, "drop", encoded(picture(90, 50)))
    expect(page.locator(".tile")).to_have_count(6)
    page.get_by_label("Max tokens").clear()
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Ask").click()
    body = sent.value.post_data_json
    assert body.keys() == {"model", "messages", "stream", "stream_options"}
    assert body["messages"][0]["content"][0]["image_url"].keys() == {"url"}


def test_the_keyboard_is_enough(page):
    def tab_to(name):
        for _ in range(25):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.id") == name:
                return
        pytest.fail(f"Tab does not reach #{name}.")

    with page.expect_file_chooser() as chooser:
        tab_to("drop")
        page.keyboard.press("Enter")
    chooser.value.set_files({"name": "a.png", "mimeType": "", "buffer": encoded(picture(90, 50))})
    expect(page.locator(".tile")).to_have_count(6)
    tab_to("question")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("Cut off at the token limit")).to_be_visible()
    expect(page.locator("#question")).to_be_focused()
    tab_to("edit")
    page.keyboard.press("Enter")
    expect(page.locator("#question")).to_be_focused()
    begin_an_endless_answer(page)
    page.keyboard.press("Escape")
    expect(page.get_by_text("Stopped: this answer is incomplete")).to_be_visible()
    tab_to("batch")
    page.keyboard.press("Space")
    expect(page.locator("#code")).to_contain_text("foveate batch")
    page.get_by_role("button", name="Remove a.png").press("Enter")
    expect(page.locator("#drop")).to_be_focused()


def test_nothing_is_wider_than_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    choose(page, {f"{'long' * 40}.pdf": text_pdf("One", "Two"), f"{'bad' * 40}.png": b"?"})
    ask(page, "word" * 60)
    copied(page, "curl")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    for control in page.locator(":is(button, input, select, textarea, .asked):visible").all():
        box = control.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 320
