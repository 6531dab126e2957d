"""A document in a prompt stands for its pages, at the size that the model uses."""

import base64
import json

import numpy as np
import pytest
import transformers

from benchmarks.support.costly_requests import slow_pdf
from foveate import RequestError
from foveate.deploy.protocol.batch_file import parse_request
from foveate.models.files import ModelFiles
from foveate.processors.hf_backend.page_size import page_size
from foveate.processors.hf_backend.processor import TransformersProcessor
from foveate.processors.media.pages import Page
from foveate.processors.prompts import Chat, ask_about
from foveate.processors.settings import ProcessorSettings
from tests.support.answers import greedy
from tests.support.checkpoints import qwen_vl
from tests.support.checkpoints.idefics3 import Case
from tests.support.checkpoints.recipes import CARRIED, NAMES
from tests.support.pdfs import encrypted_pdf, pdf, rendered, text_pdf
from tests.support.pictures import encoded, picture
from tests.support.server import data_url

THREE = text_pdf("One", "Two", "Three")
A4 = pdf(b"", size=(595, 842))


def asking(*parts):
    return [{"role": "user", "content": [*parts, "What is this?"]}]


def file_part(content, **options):
    return {
        "type": "file",
        "file": {"filename": "a.pdf", "file_data": data_url(content)},
        **options,
    }


def assert_same(actual, expected):
    assert actual.token_ids == expected.token_ids
    assert [item.key for item in actual.items] == [item.key for item in expected.items]


def test_chat_and_generate_answer_as_transformers_does_for_the_pages(tiny_llm, tiny_reference):
    expected = tiny_reference.answer(Case("What is this?", rendered(THREE, 40)[::2]))
    options = {"pages": "1,3", "dpi": 40}
    expected.check(tiny_llm.chat(asking(file_part(THREE, **options)), expected.params)[0])
    prompt = expected.prompt | options | {"multi_modal_data": {"image": THREE}}
    expected.check(tiny_llm.generate(prompt, expected.params)[0])


def test_a_bad_document_fails_only_its_own_prompt(tiny_llm):
    chats = [asking(file_part(content, pages=1)) for content in (encrypted_pdf(), THREE, b"%PDF-")]
    first, second, third = tiny_llm.chat(chats, greedy(2))
    assert "password" in str(first.error) and "damaged" in str(third.error)
    assert len(second.outputs[0].token_ids) == 2


def test_each_form_of_a_document_gives_the_same_prompt(processor, tmp_path):
    path = tmp_path / "a.pdf"
    path.write_bytes(THREE)
    expected = processor(ask_about(rendered(THREE, 50), "What is this?"))
    for parts in (
        [file_part(THREE)],
        [{"type": "file", "file": {"file_data": base64.b64encode(THREE).decode()}}],
        [{"type": "image", "image": path}],
        [{"type": "image", "image": {"bytes": THREE, "path": None}}],
        [{"type": "image_url", "image_url": {"url": path.as_uri()}}],
        [{"type": "image", "image": Page(THREE, number)} for number in (1, 2, 3)],
    ):
        chat = Chat(messages=asking(*(part | {"dpi": 50} for part in parts)))
        prompt = processor(chat)
        assert_same(prompt, expected)
        assert prompt.text_layer == "One\n\nTwo\n\nThree"
        assert processor.measure(chat).token_ids == expected.token_ids
    assert expected.text_layer == ""


def test_a_line_of_an_openai_batch_file_takes_a_file_part(processor):
    body = {"messages": asking(file_part(THREE, pages="2-"))}
    assert processor(parse_request("m", None, json.dumps(body)).chat).text_layer == "Two\n\nThree"


def test_a_tiff_stands_for_its_pages_between_other_images(processor):
    images = [picture(40 + n, 30, n) for n in range(4)]
    scan = encoded(images[1], "TIFF", save_all=True, append_images=[images[2]])
    prompt = processor(ask_about([images[0], scan, images[3]], "?"))
    assert_same(prompt, processor(ask_about(images, "?")))


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "file", "file": {"file_id": "file-1"}}, "stores no files"),
        ({"type": "file", "file": {"filename": "a.pdf"}}, "needs file_data"),
        ({"type": "file", "file": {"file_data": THREE, "pages": "1"}}, "beside 'file'"),
        (file_part(THREE, pages="4-"), "last page is 3"),
        (file_part(THREE, dpi=0), "dpi must be"),
        (file_part(THREE, dpi=float("nan")), "dpi must be"),
        ({"type": "image", "image": picture(9, 9), "pages": "2"}, "last page is 1"),
        (file_part(slow_pdf(pages=2000)), "2,000 pages.*choose fewer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_part_gives_its_cause(processor, part, message):
    with pytest.raises(RequestError, match=message):
        processor(Chat(messages=asking(part)))


def test_pages_count_against_the_limits_on_images(make_processor, tiny):
    for options, message in [
        ({"limit_mm_per_prompt": {"image": 2}}, "3 pages.*limit_mm_per_prompt"),
        ({"max_prompt_pixels": 50_000}, "max_prompt_pixels"),
    ]:
        limited = make_processor(tiny, **options)
        assert limited(ask_about([THREE], "?", pages="2-", dpi=72)).text_layer == "Two\n\nThree"
        with pytest.raises(RequestError, match=message):
            limited(ask_about([THREE], "?", dpi=72))


@pytest.mark.parametrize("name", NAMES)
def test_a_page_gets_the_finest_tiling_and_no_more_pixels_than_that(make_processor, name):
    processor = make_processor(CARRIED / name / "checkpoint")
    (page,) = processor.measure(ask_about([A4], "?")).images
    (large,) = processor.measure(ask_about([A4], "?", dpi=600)).images
    assert page.tiles == large.tiles
    assert page.width / page.height == pytest.approx(595 / 842, rel=0.01)
    tile = processor.family._tile_size
    across = max(tile * grid.columns / grid.width for grid in page.grids) / page.width
    down = max(tile * grid.rows / grid.height for grid in page.grids) / page.height
    assert max(across, down) == pytest.approx(1, abs=0.01)


def backend(folder):
    settings = ProcessorSettings(max_model_len=100_000, vocab_size=320)
    config = transformers.AutoConfig.from_pretrained(folder)
    return TransformersProcessor(ModelFiles(folder=folder), config, settings)


def test_idefics3_renders_at_its_longest_edge_on_both_backends(processor, tiny, tiny_reference):
    edge = tiny_reference.processor.image_processor.size["longest_edge"]
    content = text_pdf("One", "Two", "Three", size=(4 * edge, 2 * edge))
    images = rendered(content, dpi=72 / 4)
    chat = ask_about([content], "?")
    assert_same(processor(chat), processor(ask_about(images, "?")))
    wrapped = backend(tiny)
    prompt = wrapped(chat)
    expected = wrapped(ask_about(images, "?")).model_inputs["pixel_values"]
    np.testing.assert_array_equal(prompt.model_inputs["pixel_values"], expected)
    assert prompt.text_layer == "One\n\nTwo\n\nThree"
    assert len(wrapped.measure(chat, with_previews=True).previews) == 3


@pytest.mark.parametrize(("max_pixels", "pixels"), [(300_000, 300_000), (2**24, 2_000_000)])
def test_qwen_renders_whole_tokens_within_its_limit(make_processor, tmp_path, max_pixels, pixels):
    folder = qwen_vl.save_tiny_checkpoint(tmp_path)
    processor = make_processor(folder, mm_processor_kwargs={"max_pixels": max_pixels})
    (page,) = processor.measure(ask_about([A4], "?")).images
    assert page.width * page.height == page.tokens * processor.family._config.cell_size**2
    assert page.width * page.height == pytest.approx(pixels, rel=0.06)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("Gemma3", {"size": {"height": 896, "width": 896}}, (896, 1792)),
        ("CLIP", {"size": {"shortest_edge": 336}}, (336, 672)),
        ("LlavaNext", {"image_grid_pinpoints": [[336, 672], [672, 336]]}, (336, 672)),
        ("Pixtral", {"size": {"longest_edge": 1540}}, (770, 1540)),
        ("Qwen2VL", {"size": {"shortest_edge": 3136, "longest_edge": 500_000}}, (500, 1000)),
        ("GotOcr2", {"max_patches": 12}, (1000, 2000)),
    ],
)
def test_the_backend_reads_the_size_from_transformers_processors(name, settings, expected):
    image_processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    assert page_size(image_processor, {}, (1000, 2000)) == expected
