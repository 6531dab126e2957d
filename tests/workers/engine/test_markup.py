"""A model's output markup stays in the text, and its control tokens do not."""

import re

import pytest
import transformers

from foveate import LLM, SamplingParams
from foveate.processors.tokenizer import Tokenizer
from foveate.workers.engine.detokenizer import Detokenizer, TokenDecoder
from tests.support.doctags import save_reciting_checkpoint

# Special tokens as each publisher spells them: the markup, and then the control tokens.
VOCABULARIES = {
    "granite-docling": (
        "<doctag> </doctag> <text> <page_header> <section_header_level_1> <picture> <otsl> <fcel> "
        "<nl> <key_ </key_ <page_break> <checkbox_selected>",
        "<|pad|> <|end_of_text|> <|start_of_role|> <|end_of_role|> <|unk|> <image> <global-img> "
        "<fake_token_around_image> <row_1_col_2>",
    ),
    "qwen": (
        "<|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|> <|quad_start|>",
        "<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|vision_pad|> "
        "<|image_pad|> <|video_pad|>",
    ),
    "deepseek": (
        "<|ref|> <|/ref|> <|det|> <|/det|> <|grounding|>",
        "<|User|> <|Assistant|> <|EOT|> "
        + "<|begin▁of▁sentence|> <|▁pad▁|> <|place▁holder▁no▁7|>".replace("|", "\uff5c"),
    ),
    "internvl": (
        "<ref> </ref> <box> </box> <quad> </quad>",
        "<unk> <s> </s> <img> </img> <IMG_CONTEXT> <video> <|end|>",
    ),
    "phi": ("", "<|system|> <|user|> <|assistant|> <|end|> <|image|> <|placeholder1|>"),
    "florence": ("<loc_12> <poly> </poly> <sep>", "<pad>"),
    "gemma": ("", "<bos> <eos> <start_of_turn> <end_of_turn> <start_of_image> <unused3>"),
    "llama": ("", "<|begin_of_text|> <|start_header_id|> <|eot_id|> <|reserved_special_token_2|>"),
}
DOCTAGS = "<doctag><text><loc_1>Hi<|end_of_role|></text></doctag>?"


def shown(loaded, tokens):
    """The tokens that reach the text by default."""
    detokenizer = Detokenizer(TokenDecoder(Tokenizer(loaded, re.compile("<image>"))), True)
    return [text for text in map(detokenizer.push, loaded.convert_tokens_to_ids(tokens)) if text]


@pytest.mark.parametrize("publisher", VOCABULARIES)
def test_a_publishers_special_tokens(tiny, publisher):
    markup, control = map(str.split, VOCABULARIES[publisher])
    loaded = transformers.AutoTokenizer.from_pretrained(tiny)
    loaded.add_tokens([*markup, *control], special_tokens=True)
    assert shown(loaded, [*markup, *control]) == markup


def test_a_control_token_of_any_name_is_known_by_its_use(tiny):
    tokens = ["<speaker>", "<filler>", "<think>", "</think>", "<point>"]
    loaded = transformers.AutoTokenizer.from_pretrained(tiny)
    loaded.add_special_tokens({"pad_token": "<filler>", "extra_special_tokens": tokens})
    loaded.chat_template = "{% for m in messages %}<speaker>{{ m.content }}{% endfor %}<think>"
    assert shown(loaded, tokens) == ["<think>", "</think>", "<point>"]


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    return save_reciting_checkpoint(tmp_path_factory.mktemp("reciting"), DOCTAGS)


@pytest.fixture(scope="module", params=["native", "transformers"])
def llm(request, reciting):
    with LLM(reciting, dtype="float32", model_impl=request.param) as llm:
        yield llm


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({}, "<doctag><text><loc_1>Hi</text></doctag>?"),
        ({"skip_special_tokens": True}, "<doctag><text><loc_1>Hi</text></doctag>?"),
        ({"skip_special_tokens": False}, DOCTAGS),
        ({"stop": "</doctag>"}, "<doctag><text><loc_1>Hi</text>"),
        ({"stop": "i</text>"}, "<doctag><text><loc_1>H"),
        ({"stop": "<|end_of_role|></text>"}, "<doctag><text><loc_1>Hi"),
        (
            {"stop": "</doctag>", "include_stop_str_in_output": True},
            "<doctag><text><loc_1>Hi</text></doctag>",
        ),
    ],
)
def test_through_the_engine(llm, params, text):
    messages = [{"role": "user", "content": "Read it."}]
    (output,) = llm.chat(messages, SamplingParams(temperature=0, **params))[0].outputs
    assert (output.text, output.finish_reason) == (text, "stop")
    assert output.stop_reason == params.get("stop")
