"""Real granite-docling reads the sample PDF as it was drawn."""

import pytest

from foveate import LLM, ModelError
from foveate.cluster.batch.export.markdown import PageAnswer, default_prompt, to_markdown
from foveate.models.files import FileRequest, resolve_files
from foveate.processors.media.pages import Page
from foveate.processors.prompts import ask_about
from tests.support import doctags
from tests.support.server import Server

pytestmark = pytest.mark.slow
NUMBERS = (1, 2)


@pytest.fixture(scope="module")
def folder():
    try:
        return resolve_files(FileRequest(model=doctags.GRANITE_DOCLING)).folder
    except ModelError as error:
        pytest.skip(f"needs the real weights: {error}")


def test_the_default_settings_give_the_drawn_text(folder):
    pages = []
    with LLM(folder) as llm:
        for number in NUMBERS:
            chat = ask_about([Page(doctags.SAMPLE_PDF, number)], default_prompt(folder))
            (output,) = llm.chat(chat.messages)[0].outputs
            pages.append(PageAnswer(number, output.text, output.finish_reason, None))
    assert doctags.blocks_of(to_markdown(pages)) == doctags.drawn_blocks()


@pytest.mark.usefixtures("folder")
def test_doclings_request_gives_the_drawn_text(tmp_path):
    with Server(tmp_path, doctags.GRANITE_DOCLING) as server:
        choices = [doctags.ask_as_docling(server, "granite_docling preset", n) for n in NUMBERS]
    markdown = doctags.docling_markdown([choice["message"]["content"] for choice in choices])
    assert doctags.blocks_of(markdown) == doctags.drawn_blocks()
