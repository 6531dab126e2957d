"""OpenAI's `file` part, sent by the `openai` client."""

import base64

import openai
import pytest

from benchmarks.support.costly_requests import slow_pdf
from tests.support.pdfs import encrypted_pdf, rendered, text_pdf
from tests.support.server import about

THREE = text_pdf("One", "Two", "Three")


def pdf_url(content):
    return f"data:application/pdf;base64,{base64.b64encode(content).decode()}"


def asking(file, **options):
    file = {"filename": "a.pdf", "file_data": file} if isinstance(file, str) else file
    parts = [{"type": "file", "file": file, **options}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


def test_a_file_is_answered_as_its_pages_are(server, media_folder):
    (media_folder / "a.pdf").write_bytes(THREE)
    expected = server.chat("tiny", about(*rendered(THREE, 40)[1:]), logprobs=True)
    bare = base64.b64encode(THREE).decode()
    for data in (pdf_url(THREE), bare, (media_folder / "a.pdf").as_uri()):
        answer = server.chat("tiny", asking(data, pages="2-", dpi=40), logprobs=True)
        assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
        assert answer.choices[0].message == expected.choices[0].message
        logprobs = [[t.logprob for t in a.choices[0].logprobs.content] for a in (answer, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def test_tokenize_lists_each_page(server):
    body = {"model": "tiny", "messages": asking(pdf_url(THREE), dpi=72), "return_previews": True}
    counted = server.post("/tokenize", body).json()
    assert [(image["width"], image["height"]) for image in counted["images"]] == [(200, 100)] * 3
    assert len(set(counted["previews"])) == 3
    assert counted["count"] == server.chat("tiny", body["messages"]).usage.prompt_tokens


def test_a_bad_file_gets_400_with_the_cause(server, tmp_path):
    outside = tmp_path / "a.pdf"
    outside.write_bytes(THREE)
    for messages, message in [
        (asking({"file_id": "file-1"}), "stores no files"),
        (asking({"file_data": pdf_url(THREE), "pages": "1"}), "beside"),
        (asking(str(outside)), "file_data must be"),
        (asking(outside.as_uri()), "outside allowed_local_media_path"),
        (asking(pdf_url(encrypted_pdf())), "needs a password"),
        (asking(pdf_url(THREE[:60])), "damaged"),
        (asking(pdf_url(THREE), pages=9), "last page is 3"),
        (asking(pdf_url(THREE), pages="x"), "pages must be"),
        (asking(pdf_url(slow_pdf(pages=65))), "65 pages.*limit_mm_per_prompt"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            server.chat("tiny", messages)


@pytest.mark.slow
def test_a_page_that_hangs_delays_no_other_and_gets_400(server):
    slow = server.begin("tiny", asking(pdf_url(slow_pdf(fills=10**6)), dpi=144))
    server.wait_for("tiny", num_requests_preprocessing=1)
    assert server.chat("tiny", asking(pdf_url(THREE))).choices[0].finish_reason
    assert server.metric("num_requests_preprocessing", "tiny") >= 1
    response = slow.getresponse()
    assert response.status == 400 and b"max_page_seconds" in response.read()
