"""docling's requests, to a tiny model that writes DocTags."""

import pytest

from tests.support import doctags


@pytest.mark.parametrize("settings", doctags.DOCLING_REQUESTS)
def test_its_stock_request_gives_markdown(server, settings):
    choice = doctags.ask_as_docling(server, settings, 1)
    assert choice["finish_reason"] == "stop"
    assert doctags.docling_markdown([choice["message"]["content"]]) == "# Crops\n\nFig."


def test_a_stream_keeps_the_markup(server):
    messages = [{"role": "user", "content": "Read it."}]
    chunks = server.chat(doctags.GRANITE_DOCLING, messages, max_tokens=99, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == doctags.TINY_PAGE
