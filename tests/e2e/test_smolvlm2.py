"""SmolVLM2 on still images, in float32, against transformers with its Pillow processor."""

import pytest
import transformers

from foveate import ModelError
from foveate.models.files import FileRequest, resolve_files
from tests.support.checkpoints import smolvlm2
from tests.support.checkpoints.idefics3 import Case
from tests.support.parity import (
    answers_of,
    check_native,
    meta_tensors,
    unread_tensors,
    varied_cases,
)
from tests.support.pictures import photograph, picture

ONE_TILE = {"do_image_splitting": False}


# As in the 2.2B, the second tower's patches do not fill its tile.
@pytest.mark.parametrize("variant", [{}, {"tied": True, "vision_config": {"patch_size": 7}}])
def test_a_tiny_checkpoint(variant, tmp_path, caplog):
    folder = smolvlm2.save_tiny_checkpoint(tmp_path, **variant)
    cases = [*varied_cases(), Case("What is this?", [picture(90, 50)], ONE_TILE)]
    expected = answers_of(smolvlm2.reference(folder), cases)
    assert len({tuple(answer.token_ids) for answer in expected}) == len(cases)
    check_native(folder, cases, expected, caplog)


SMALL_TOWER = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
LARGE_TOWER = {"intermediate_size": 4304, "num_hidden_layers": 27, "image_size": 384}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "mlp", "layers", "heads", "kv_heads", "tower", "scale_factor"),
    [
        pytest.param(960, 2560, 32, 15, 5, SMALL_TOWER, 4, id="500M"),
        pytest.param(2048, 8192, 24, 32, 32, LARGE_TOWER | {"patch_size": 14}, 3, id="2.2B"),
    ],
)
def test_the_larger_sizes_use_every_tensor(
    hidden, mlp, layers, heads, kv_heads, tower, scale_factor, tmp_path
):
    text = {
        "model_type": "llama",
        "vocab_size": 49280,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    config = transformers.SmolVLMConfig(
        text_config=text, vision_config=tower, scale_factor=scale_factor
    )
    config.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    tensors = meta_tensors(transformers.SmolVLMForConditionalGeneration, config)
    assert not unread_tensors(tmp_path, tensors)


@pytest.mark.slow
def test_the_real_weights_on_photographs(caplog):
    try:
        folder = resolve_files(FileRequest(model=smolvlm2.SMOLVLM2)).folder
    except ModelError as error:
        pytest.skip(f"needs the real weights: {error}")
    two = [photograph("chelsea.png"), photograph("coffee.png")]
    cases = [
        Case("Describe this image.", [photograph("astronaut.png")], ONE_TILE),
        Case("How do these differ?", two, ONE_TILE),
        Case("What is this?", [photograph("rocket.jpg")], {"size": {"longest_edge": 1024}}),
        Case("Name three rivers of Europe."),
    ]
    expected = answers_of(smolvlm2.reference(folder), cases, 16)
    check_native(smolvlm2.SMOLVLM2, cases, expected, caplog)
