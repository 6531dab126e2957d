"""A tiny checkpoint that writes DocTags, and what the sample PDF should read as."""

import re
import runpy
from pathlib import Path

import pypdfium2
import torch
import transformers

from tests.support.checkpoints.idefics3 import save_tiny_checkpoint
from tests.support.server import about

GRANITE_DOCLING = "ibm-granite/granite-docling-258M"
EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLE_PDF = EXAMPLES / "documents" / "harvest.pdf"
TINY_PAGE = "<doctag><title><loc_1><loc_2><loc_8><loc_9>Crops</title><text>Fig.</text></doctag>"
# The requests of docling 2.155's VlmPipeline, without their `model` and `messages`.
DOCLING_REQUESTS = {
    "granite_docling preset": {
        "temperature": 0.0,
        "max_tokens": 8192,
        "stop": ["</doctag>", "<|end_of_text|>"],
    },
    "GRANITEDOCLING_VLLM_API": {
        "max_tokens": 4096,
        "skip_special_tokens": True,
        "temperature": 0.0,
    },
}


def ask_as_docling(server, settings, number):
    """Sends docling's request for a page of the sample PDF. Returns the response's choice."""
    image = pypdfium2.PdfDocument(SAMPLE_PDF)[number - 1].render(scale=2).to_pil().convert("RGBA")
    messages = about(image, question="Convert this page to docling.")
    body = {"messages": messages, "model": GRANITE_DOCLING, **DOCLING_REQUESTS[settings]}
    response = server.post("/v1/chat/completions", body, timeout=600)
    assert response.ok, response.text
    return response.json()["choices"][0]


def docling_markdown(answers):
    """What docling makes of the answers, without Foveate's `to_markdown`."""
    from docling_core.types.doc import DoclingDocument, DocTagsDocument

    pages = DocTagsDocument.from_doctags_and_image_pairs(answers, None)
    return DoclingDocument.load_from_doctags(pages).export_to_markdown()


def save_reciting_checkpoint(folder, answer, **text_config):
    """A model that gives `answer` to any chat. Each tag in it is a special token.

    Its layers add nothing, so a token alone decides the next: none may occur twice.
    """
    save_tiny_checkpoint(folder, **text_config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(re.findall("<.+?>", answer), special_tokens=True)
    tokenizer.save_pretrained(folder)
    chain = [*tokenizer.encode(f":{answer}"), tokenizer.eos_token_id]  # a chat prompt ends in ":"
    assert len(set(chain)) == len(chain)
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(folder)
    decoder = model.model.text_model
    with torch.no_grad():
        for weight in [*decoder.parameters(), model.lm_head.weight]:
            weight.zero_()
        decoder.norm.weight.fill_(1)
        for axis, token_id in enumerate(chain[:-1]):
            decoder.embed_tokens.weight[token_id, axis] = 1
            model.lm_head.weight[chain[axis + 1], axis] = 1
    model.save_pretrained(folder)
    return folder


def drawn_blocks():
    """The sample PDF's content, from the script that draws it, in the form of `blocks_of`."""
    pages = runpy.run_path(str(EXAMPLES / "draw_documents.py"))["PAGES"]
    return [
        (kind, " ".join(content) if kind == "paragraph" else content)
        for blocks in pages
        for kind, content in blocks
    ]


def blocks_of(markdown):
    """Each heading, paragraph and table of a Markdown text."""
    blocks = []
    for block in markdown.strip().split("\n\n"):
        if block.startswith("#"):
            blocks.append(("heading", block.lstrip("# ")))
        elif block.startswith("|"):
            header, rule, *body = block.split("\n")
            assert set(rule) <= set("|-: ")
            rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in (header, *body)]
            blocks.append(("table", rows))
        else:
            blocks.append(("paragraph", block))
    return blocks
