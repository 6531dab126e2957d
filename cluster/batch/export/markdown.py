"""Joins a model's answers for a document's pages into one Markdown text."""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_DOCTAGS_PROMPT = "Convert this page to docling."
_MARKDOWN_PROMPT = (
    "Convert this page to Markdown. Keep all of its text, in reading order, and write its tables "
    "as Markdown tables. Answer with the Markdown alone."
)
_INSTALL = 'install the docling extra, with `pip install ".[docling]"` in Foveate\'s folder'
_VOCABULARY_FILES = ("tokenizer_config.json", "added_tokens.json", "tokenizer.json")
_EARLY_ENDS = {
    "length": "the answer reached its token limit",
    "repetition": "the model began to repeat itself",
}

_DOCTAGS_START = re.compile(r"\s*(<doctag>|(<\w+>)+<loc_\d+>)")
# The DocTags that have an end tag. Others, such as table cells and locations, have none.
_ELEMENT_TAG = re.compile(
    r"<(/?)(title|text|section_header_level_\d|page_header|page_footer|caption|footnote|formula"
    r"|code|picture|chart|otsl|document_index|(?:un)?ordered_list|list_item|inline"
    r"|checkbox_(?:un)?selected)>"
)
# docling-core leaves the words of these elements out of its Markdown, so they are read as text.
_TEXT_TAG = re.compile(r"<(/?)(?:paragraph|(?:key|value)_\d+)>")
_FORM_TAG = re.compile("</?key_value_region>")
# docling-core takes the "<" in a cell such as "<0.05" for the start of a tag.
_LESS_THAN = re.compile(r"<(?![a-zA-Z/_])")
_LESS_THAN_STAND_IN = "\ufdd0"  # a noncharacter
_ANY_TAG = re.compile(r"</?[a-z]\w*>")
_PARTIAL_TAG = re.compile(r"</?([a-z]\w*)?\Z")
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})\s*([^`]*)")


@dataclass(frozen=True, slots=True)
class PageAnswer:
    number: int | None  # from 1; None if the whole document failed
    text: str | None
    finish_reason: str
    error: str | None


def default_prompt(model_folder: Path | str) -> str:
    return _DOCTAGS_PROMPT if _writes_doctags(model_folder) else _MARKDOWN_PROMPT


def check_converter(model_folder: Path | str) -> None:
    """Raises before any page is read, if `to_markdown` could not convert this model's answers."""
    if _writes_doctags(model_folder):
        _require_docling()


def to_markdown(pages: Sequence[PageAnswer]) -> str:
    """A page that failed or is incomplete gets a note, after whatever was read of it."""
    ordered = sorted(pages, key=lambda page: page.number or 0)
    blocks = [block for page in ordered for block in _page_blocks(page) if block]
    return "\n\n".join(blocks) + "\n"


def _writes_doctags(model_folder: Path | str) -> bool:
    paths = [Path(model_folder, name) for name in _VOCABULARY_FILES]
    return any(path.is_file() and b'"<doctag>"' in path.read_bytes() for path in paths)


def _require_docling() -> None:
    if importlib.util.find_spec("docling_core") is None:
        raise ValueError(
            f"This model writes DocTags, which need docling-core to become Markdown: {_INSTALL}."
        )


def _page_blocks(page: PageAnswer) -> list[str]:
    subject = "This document" if page.number is None else f"Page {page.number}"
    text = page.text or ""
    notes = []
    if _DOCTAGS_START.match(text):
        _require_docling()
        try:
            text = _from_doctags(text)
        except Exception as error:  # docling-core has no error type for malformed DocTags
            text = " ".join(_ANY_TAG.sub(" ", text).split())
            cause = str(error).partition("\n")[0]
            notes.append(_note(f"{subject} lost its layout", f"its DocTags are invalid ({cause})"))
    else:
        text = _from_markdown(text)
    if page.error is not None or page.text is None:
        notes.append(_note(f"{subject} failed", page.error or "it has no answer"))
    elif page.finish_reason != "stop":
        cause = _EARLY_ENDS.get(page.finish_reason, f"the answer ended with {page.finish_reason}")
        notes.append(_note(f"{subject} is incomplete", cause))
    return [text, *notes]


def _note(summary: str, cause: str) -> str:
    one_line = " ".join(cause.split()).removesuffix(".").replace("<", "&lt;")
    return f"> **{summary}:** {one_line}."


def _from_doctags(doctags: str) -> str:
    from docling_core.types.doc.doctags import DocTagsDocument
    from docling_core.types.doc.document import DoclingDocument

    doctags = _close_elements(_TEXT_TAG.sub(r"<\1text>", _FORM_TAG.sub("", doctags)))
    doctags = _LESS_THAN.sub(_LESS_THAN_STAND_IN, doctags)
    tagged = DocTagsDocument.from_doctags_and_image_pairs([doctags], None)
    document = DoclingDocument.load_from_doctags(tagged)
    has_items = document.texts or document.tables or document.pictures
    if not has_items and _ANY_TAG.sub("", doctags).strip():
        raise ValueError("their text is in no known element")
    return document.export_to_markdown().replace(_LESS_THAN_STAND_IN, "<")


def _close_elements(doctags: str) -> str:
    """docling-core drops the content of an element that the end of the answer left open."""
    doctags = _PARTIAL_TAG.sub("", doctags.rstrip().removesuffix("</doctag>"))
    open_names: list[str] = []
    for slash, name in _ELEMENT_TAG.findall(doctags):
        if not slash:
            open_names.append(name)
        elif name in open_names:
            while open_names.pop() != name:
                pass
    return doctags + "".join(f"</{name}>" for name in reversed(open_names))


def _from_markdown(text: str) -> str:
    """Closes a code block that was cut off, so that it does not take in the later pages."""
    lines = _without_outer_fence(text.strip().split("\n"))
    return "\n".join([*lines, _open_fence(lines)]).strip()


def _without_outer_fence(lines: list[str]) -> list[str]:
    """Chat models often put their whole answer in a code block."""
    first = _FENCE.fullmatch(lines[0].rstrip())
    if first is None:
        return lines
    fence, language = first.groups()
    inner = lines[1:]
    ends = [index for index, line in enumerate(inner) if line.strip() == fence]
    if language.lower() in ("markdown", "md"):
        # The answer may be cut off, hold code blocks of its own, or go on after the block.
        if ends and _open_fence(inner) and not _open_fence(inner[: ends[-1]]):
            del inner[ends[-1]]
        return inner
    return inner[:-1] if not language and ends == [len(inner) - 1] else lines


def _open_fence(lines: Sequence[str]) -> str:
    """The fence of the code block that is still open after the last line, or an empty string."""
    fence = ""
    for line in lines:
        if match := _FENCE.fullmatch(line.rstrip()):
            if not fence:
                fence = match[1]
            elif match[1].startswith(fence) and not match[2]:
                fence = ""
    return fence
