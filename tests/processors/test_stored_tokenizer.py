"""Without transformers, a tokenizer and a chat template give what they give with it."""

import itertools
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers
from tokenizers import pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from foveate.models.families.loader import read_model_config
from foveate.models.files import FileRequest, resolve_files
from foveate.models.loading.checkpoint import Checkpoint
from foveate.processors.chat import jinja
from foveate.processors.families.base import load_family_processor
from foveate.processors.stored_tokenizer import load_stored_tokenizer
from foveate.processors.tokenizer import Tokenizer, load_tokenizer
from tests.support.checkpoints import built, recipes
from tests.support.checkpoints.idefics3 import SMOLVLM
from tests.support.checkpoints.smolvlm2 import SMOLVLM2

TEXTS = [
    "",
    " What's  12,345.6 +   7?\r\n\n\tI'LL see ",
    "Cafe\u0301 हिन्दी café ｶ 你好 🙂\u200d \x00",
    "<s>a</s> <image>\n<|im_end|> b <IMG_CONTEXT><|image_pad|><end_of_utterance>\nc<|end|> d",
]


def family_of(folder):
    checkpoint = Checkpoint(folder)
    return load_family_processor(checkpoint, read_model_config(checkpoint))


def is_stored(folder):
    as_stored = family_of(folder).tokenizer_as_stored
    return load_stored_tokenizer(Checkpoint(folder), as_stored) is not None


def assert_same_as_transformers(folder):
    family = family_of(folder)
    assert_same(family.tokenizer, Tokenizer(family.load_tokenizer(), family.any_tag))


def assert_same(ours, theirs):
    facts = ("special_ids", "named_tokens", "bos_id", "eos_id", "pad_id", "longest_token")
    for name in (*facts, "control_tokens", "skipped_ids"):
        assert getattr(ours, name) == getattr(theirs, name), name
    texts = [*TEXTS, " x ".join(theirs.control_tokens.values())]
    for text in [*texts, *theirs.escape(texts, lambda _: True)]:
        for add_special_tokens in (True, False):
            expected = theirs.encode(text, add_special_tokens)
            assert ours.encode(text, add_special_tokens) == expected
            assert ours.decode(expected) == theirs.decode(expected)
    assert ours.decode(range(2000)) == theirs.decode(range(2000))
    assert ours.find("<no such token>") is None


@pytest.mark.parametrize("name", recipes.NAMES)
def test_reference_checkpoints(name):
    assert_same_as_transformers(recipes.CARRIED / name / "checkpoint")
    assert is_stored(recipes.CARRIED / name / "checkpoint")


@pytest.mark.parametrize("name", built.BUILDERS)
def test_built_checkpoints(name, tmp_path):
    built.BUILDERS[name][0](tmp_path)
    assert_same_as_transformers(tmp_path)
    assert is_stored(tmp_path) or not re.match("qwen|internvl|smolvlm", name)


@pytest.mark.parametrize(
    ("model_type", "class_name"),
    [
        ("gemma3", "GemmaTokenizer"),
        ("idefics3", "GPT2Tokenizer"),
        ("qwen2_5_vl", "Qwen2Tokenizer"),
        ("qwen3_5", "Qwen2Tokenizer"),
        ("qwen3_5_moe", "Qwen3_5Tokenizer"),
    ],
)
def test_classes_that_replace_the_pipeline(model_type, class_name, tmp_path):
    """The vocabulary merges across spaces, digits and marks, so that any other split shows."""
    tokenizer_class = getattr(transformers, class_name)
    if model_type == "gemma3":
        special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
        letters = sorted(set("▁".join(TEXTS)) - set(" 好"))
        alphabet = [*letters, *(f"<0x{n:02X}>" for n in range(200))]
        pieces = ["▁".join(TEXTS).replace(" ", "▁").replace("好", "")]
    else:
        special = ["<|endoftext|>"]
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pieces = [piece for text in TEXTS for piece, _ in whole.pre_tokenize_str(text)]
    merges = [*dict.fromkeys(pair for piece in pieces for pair in itertools.pairwise(piece))]
    vocab = {token: n for n, token in enumerate([*special, *alphabet, *map("".join, merges)])}
    tokenizer_class(vocab=vocab, merges=merges).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    stored |= dict.fromkeys(("normalizer", "pre_tokenizer", "decoder"))
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    checkpoint = Checkpoint(tmp_path)
    tag = re.compile("<image>")
    ours = Tokenizer(load_stored_tokenizer(checkpoint, as_stored=False), tag)
    assert_same(ours, Tokenizer(load_tokenizer(checkpoint), tag))


@pytest.mark.parametrize(
    "model",
    [
        SMOLVLM,
        pytest.param(SMOLVLM2, marks=pytest.mark.slow),
        pytest.param("ibm-granite/granite-docling-258M", marks=pytest.mark.slow),
    ],
)
def test_published_tokenizers(model):
    folder = resolve_files(FileRequest(model=model, weights=False)).folder
    assert_same_as_transformers(folder)
    assert is_stored(folder)


@pytest.mark.parametrize(
    ("settings", "stored"),
    [
        ({"pad_token": "<new>"}, False),
        ({"pad_token": {"__type": "AddedToken", "content": "<image>"}}, False),
        ({"extra_special_tokens": ["<image>", "<new>"]}, False),
        ({"added_tokens_decoder": {"400": {"content": "<new>", "special": True}}}, False),
        ({"split_special_tokens": True}, False),
        ({"tokenizer_class": "LlamaTokenizer"}, False),
        ({"tokenizer_class": "GPT2Tokenizer"}, False),  # it adds <|endoftext|>
        ({"tokenizer_class": "GPT2TokenizerFast", "unk_token": None}, True),
        ({"tokenizer_class": "GPT2Tokenizer", "unk_token": None, "add_prefix_space": True}, True),
        ({"add_bos_token": True, "add_eos_token": True}, True),
        ({"extra_special_tokens": {"tile_token": "<global-img>"}}, True),
    ],
)
def test_settings_that_change_the_tokenizer(tiny, tmp_path, settings, stored):
    folder = shutil.copytree(tiny, tmp_path / "model")
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert is_stored(folder) == stored
    assert_same_as_transformers(folder)


MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    "template",
    [
        "  {% for m in messages %}\n  {{ m.role }}\n  {% break %}\n{% endfor %}\n",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}\n{% endgeneration %}{{ a }}",
        "{{ messages | tojson }}{{ messages | tojson(indent=1, ensure_ascii=true) }}",
        "{% set n = namespace(self=0) %}{% set n.b = 1 %}{{ n.self }}{{ n.b }}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ strftime_now('%Y') }}",
        "{{ tools is none }}{{ documents }}{{ unknown }}{{ array }}{{ scalar }}{{ pair }}",
    ],
)
def test_templates_render_as_in_transformers(template):
    variables = {"array": np.zeros(2), "scalar": np.float32(2), "pair": (1, None)}
    expected = render_jinja_template([MESSAGES], chat_template=template, **variables)[0][0]
    assert jinja.render(template, messages=MESSAGES, **variables) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no') }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{{ messages.__class__.__mro__ }}",
        "{% set n = namespace(__html__=1) %}",
        "{% set n = namespace() %}{% set n._a = 1 %}",
    ],
)
def test_a_template_cannot_leave_its_sandbox(template):
    with pytest.raises(jinja.jinja2.TemplateError):
        jinja.render(template, messages=MESSAGES)


def test_a_native_model_answers_without_heavy_imports(tiny):
    script = (
        "import sys, foveate\n"
        "llm = foveate.LLM(sys.argv[1], device='cpu')\n"
        "llm.chat([{'role': 'user', 'content': 'Hi'}], foveate.SamplingParams(max_tokens=1))\n"
        "print(*{'transformers', 'ray', 'av', 'aiohttp', 'sympy'} & sys.modules.keys())"
    )
    run = subprocess.run([sys.executable, "-c", script, tiny], capture_output=True, text=True)
    assert (run.returncode, run.stdout.split()) == (0, []), run.stderr
