"""From the answers for a document's pages to its Markdown."""

import json
import sys

import pytest

from foveate.cluster.batch.export.markdown import (
    PageAnswer,
    check_converter,
    default_prompt,
    to_markdown,
)
from tests.support.doctags import blocks_of

BOX = "<loc_10><loc_20><loc_400><loc_60>"
TEXT = f"<text>{BOX}First.</text>"
TABLE = f"<otsl>{BOX}<ched>Fruit<ched>Colour<nl><fcel>Plum<fcel>Blue<nl></otsl>"
PAGE = (
    f"<doctag><page_header>{BOX}Draft</page_header>\n"
    f"<section_header_level_1>{BOX}Crops</section_header_level_1>\n{TEXT}\n{TABLE}\n"
    f"<unordered_list><list_item>{BOX}Pick</list_item><list_item>{BOX}Sell</list_item>"
    "</unordered_list>\n</doctag>"
)
CUT_OFF = "> **Page 1 is incomplete:** the answer reached its token limit."


def page(text, number=1, finish_reason="stop"):
    return PageAnswer(number, text, finish_reason, None)


@pytest.mark.parametrize("doctags", [PAGE, PAGE[: -len("</doctag>")], PAGE[len("<doctag>") :]])
def test_doctags(doctags):
    assert blocks_of(to_markdown([page(doctags)])) == [
        ("heading", "Crops"),
        ("paragraph", "First."),
        ("table", [["Fruit", "Colour"], ["Plum", "Blue"]]),
        ("paragraph", "- Pick\n- Sell"),
    ]


def test_a_form_keeps_its_words():
    form = f"<key_1>{BOX}Name<link_2></key_1><value_2>{BOX}Ada</value_2>"
    doctags = f"<doctag><key_value_region>{BOX}{form}</key_value_region></doctag>"
    assert to_markdown([page(doctags)]) == "Name\n\nAda\n"


def test_a_cell_may_hold_a_less_than_sign():
    doctags = f"<doctag>{TABLE.replace('Plum', '<0.05')}<formula>{BOX}a < b</formula></doctag>"
    assert blocks_of(to_markdown([page(doctags)])) == [
        ("table", [["Fruit", "Colour"], ["<0.05", "Blue"]]),
        ("paragraph", "$$a < b$$"),
    ]


def test_pages_are_in_order_and_each_failure_is_marked():
    pages = [
        page("Ten", 10),
        page(f"<doctag><text>{BOX}la la la", 3, "repetition"),
        PageAnswer(2, None, "error", "It took\ntoo long: see <log>."),
        page("<doctag></doctag>", 4),
        page("One"),
    ]
    assert to_markdown(pages).split("\n\n") == [
        "One",
        "> **Page 2 failed:** It took too long: see &lt;log>.",
        "la la la",
        "> **Page 3 is incomplete:** the model began to repeat itself.",
        "Ten\n",
    ]


def test_a_document_that_failed_whole():
    failed = PageAnswer(None, None, "error", "It needs a password.")
    assert to_markdown([failed]) == "> **This document failed:** It needs a password.\n"


@pytest.mark.parametrize(
    ("rest", "kept"),
    [
        (f"<text>{BOX}Half a sen", [("paragraph", "Half a sen")]),
        (f"<text>{BOX}Whole</text><text><loc_1><loc_", [("paragraph", "Whole")]),
        (f"<unordered_list><list_item>{BOX}Pi", [("paragraph", "- Pi")]),
        (TABLE.partition("Blue")[0] + "Bl", [("table", [["Fruit", "Colour"], ["Plum", "Bl"]])]),
    ],
)
def test_an_element_that_was_cut_off_is_kept(rest, kept):
    markdown = to_markdown([page(f"<doctag>{TEXT}{rest}", 1, "length")])
    assert blocks_of(markdown) == [("paragraph", "First."), *kept, ("paragraph", CUT_OFF)]


def test_no_word_is_lost_wherever_the_answer_ends():
    for end in range(len("<doctag>"), len(PAGE)):
        markdown = to_markdown([page(PAGE[:end], 1, "length")])
        words = [w for w in ("Crops", "First", "Fruit", "Blue", "Pick", "Sell") if w in PAGE[:end]]
        assert all(word in markdown for word in words), PAGE[:end]
        assert "<" not in markdown
        assert markdown.endswith(f"{CUT_OFF}\n")


@pytest.mark.parametrize(
    "bad",
    [
        f"<doctag><unknown>{BOX}Some words</unknown></doctag>",  # docling-core ignores it
        "<doctag><otsl>Some words<srow></otsl></doctag>",  # docling-core raises
    ],
)
def test_bad_doctags_fail_alone_and_keep_their_words(bad):
    good = f"<doctag>{TEXT}</doctag>"
    blocks = to_markdown([page(good), page(bad, 2), page(good, 3)]).strip().split("\n\n")
    assert blocks.pop(2).startswith("> **Page 2 lost its layout:** its DocTags are invalid")
    assert blocks == ["First.", "Some words", "First."]


@pytest.mark.parametrize(
    ("answer", "markdown"),
    [
        (" # A\n\nb <br> c\n", "# A\n\nb <br> c"),
        ("```markdown\n# A\n```", "# A"),
        ("```md\r\n# A\r\n```\r\n", "# A"),
        ("```\n# A\n```", "# A"),
        ("```markdown\n# A", "# A"),
        ("```markdown\n# A\n```\nThat is all.", "# A\nThat is all."),
        ("```markdown\n# A\n```python\nx\n```\n```", "# A\n```python\nx\n```"),
        ("```markdown\n# A\n```python\nx\n```", "# A\n```python\nx\n```"),
        ("````markdown\n```\nx\n```\n````", "```\nx\n```"),
        ("```python\nx\n```", "```python\nx\n```"),
        ("```\nx\n```\nand\n```\ny\n```", "```\nx\n```\nand\n```\ny\n```"),
        ("# A\n~~~python\nx", "# A\n~~~python\nx\n~~~"),
    ],
)
def test_markdown_needs_no_converter(answer, markdown, monkeypatch):
    monkeypatch.setitem(sys.modules, "docling_core", None)
    assert to_markdown([page(answer), page("Next", 2)]) == f"{markdown}\n\nNext\n"


def test_the_vocabulary_decides_the_prompt_and_the_converter(tiny, tmp_path, monkeypatch):
    added = {"added_tokens": [{"id": 7, "content": "<doctag>", "special": True}]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(added))
    assert default_prompt(tmp_path) == "Convert this page to docling."
    assert "Markdown" in default_prompt(tiny)
    check_converter(tmp_path)
    monkeypatch.setitem(sys.modules, "docling_core", None)
    check_converter(tiny)
    with pytest.raises(ValueError, match=r"docling-core.*\[docling\]"):
        check_converter(tmp_path)
    with pytest.raises(ValueError, match="docling-core"):
        to_markdown([page(PAGE)])
