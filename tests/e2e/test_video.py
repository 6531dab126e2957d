"""Video against transformers: its processors' recorded outputs, and its models' answers to them."""

import functools
import json

import numpy as np
import pytest
import torch
from PIL import Image

from foveate import LLM
from foveate.models.files import FileRequest, resolve_files
from tests.support.answers import Expected, check_together, greedy
from tests.support.checkpoints import internvl, internvl_original, qwen_vl, smolvlm2
from tests.support.checkpoints.idefics3 import Case
from tests.support.video_cases import CASES, RECORD, digest, expand_runs, save_checkpoint
from tests.support.videos import LOSSLESS, encode, moving_frames

RECORDED = json.loads(RECORD.read_text())


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: save_checkpoint(kind, tmp_path_factory.mktemp(kind)))


def items_in_order(processed):
    first_rows = processed.layout[processed.layout[:, 1] == 0]
    return [processed.items[item].pixels for item in first_rows[:, 0]]


def eight_bit(pixels, recorded):
    """The processor normalises a video itself where the tower would do it differently."""
    if pixels.dtype == np.uint8:
        return pixels
    return np.rint((pixels * recorded["std"] + recorded["mean"]) * 255)


def as_patches(clip):
    """From [frames, height, width, 3] to Qwen's [patches, 3, frames, 4, 4], cell by cell."""
    frames, height, width, _ = clip.shape
    split = clip.reshape(frames, height // 8, 2, 4, width // 8, 2, 4, 3)
    return split.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, 3, frames, 4, 4)


def model_inputs(kind, case, processed, recorded, reference):
    """transformers' inputs. The video's pixels are ours, once the recorded digest confirms them."""
    token_ids = reference.processor.tokenizer.encode(expand_runs(recorded["text"]))
    inputs = {"input_ids": torch.tensor([token_ids])}
    images = {}
    if case.images:
        options = {"crop_to_patches": True} if kind == "internvl" else {}
        images = reference.processor.image_processor(case.images, return_tensors="pt", **options)
    items = items_in_order(processed)
    if is_qwen := kind.startswith("qwen"):
        pixels = np.concatenate([as_patches(eight_bit(i, recorded)) for i in items if i.ndim == 4])
    else:
        before = case.options["num_frames"] if images else len(items)
        frames = items[:before] + (items[-before:] if images else [])
        pixels = np.stack(frames).transpose(0, 3, 1, 2)
    assert digest(pixels) == recorded["pixels"]
    mean, std = (np.reshape(recorded[n], (3, *[1] * (pixels.ndim - 2))) for n in ("mean", "std"))
    values = torch.tensor((pixels / 255 - mean) / std, dtype=torch.float32)
    if is_qwen:
        config = reference.model.config
        is_image = inputs["input_ids"] == config.image_token_id
        is_video = inputs["input_ids"] == config.video_token_id
        names = {"video_grid_thw", "second_per_grid_ts"} & recorded.keys()
        inputs |= {name: torch.tensor(recorded[name]) for name in names}
        inputs |= {"pixel_values_videos": values.flatten(1), **images}
        return inputs | {"mm_token_type_ids": is_image + 2 * is_video.long()}
    if images:
        tiles = images["pixel_values"].reshape(-1, *values.shape[1:])
        values = torch.cat([values[:before], tiles, values[before:]])
    return inputs | {"pixel_values": values if kind == "internvl" else values[None]}


def expected_answer(reference, prompt, inputs, tokens):
    reference.inputs = lambda _: inputs
    answer = reference.answer(Case(""), tokens)
    return Expected(prompt, answer.prompt_token_ids, answer.token_ids, answer.logprobs, 1e-3)


def check_family(kind, folder, reference, tokens, **options):
    with LLM(folder, dtype="float32", **options) as llm:
        expected = []
        for title, case in CASES[kind].items():
            prompt = case.prompt(kind)
            recorded = RECORDED[f"{kind} {title}"]
            processed = llm._engine.processor(prompt)
            tokenizer = reference.processor.tokenizer
            assert processed.token_ids == tokenizer.encode(expand_runs(recorded["text"])), title
            inputs = model_inputs(kind, case, processed, recorded, reference)
            expected.append(expected_answer(reference, prompt, inputs, tokens))
        check_together(llm, expected)


@pytest.mark.parametrize("kind", [kind for kind in CASES if "/" not in kind])
def test_tiny_checkpoints_answer_as_transformers_does(kind, folder_of):
    module = {"smolvlm": smolvlm2, "internvl": internvl}.get(kind, qwen_vl)
    folder = folder_of(kind)
    # Chunks end inside frames.
    check_family(kind, folder, module.reference(folder), 4, max_num_batched_tokens=100)


@pytest.mark.slow
def test_real_smolvlm2_answers_as_transformers_does():
    folder = resolve_files(FileRequest(model=smolvlm2.SMOLVLM2)).folder
    check_family(smolvlm2.SMOLVLM2, folder, smolvlm2.reference(folder), 16)


def test_the_original_internvl_takes_video_as_its_model_card_does(tmp_path):
    """The card's `load_video` makes an image of one tile from each of these frames."""
    folder = internvl_original.save_tiny_checkpoint(tmp_path)
    frames = moving_frames(40)
    images = [Image.fromarray(frames[n]) for n in (4, 14, 24, 33)]
    reference = internvl_original.reference(folder)
    lines = "".join(f"Frame{n}: <IMG_CONTEXT>\n" for n in (1, 2, 3, 4))
    text = f"<|im_start|>user\n{lines}What?<|im_end|>\n<|im_start|>assistant\n"
    inputs = reference.processor(
        text=text, images=images, crop_to_patches=False, return_tensors="pt"
    )
    expected = expected_answer(reference, None, inputs, 4)
    video = {"type": "video", "video": encode(frames, **LOSSLESS), "num_frames": 4}
    with LLM(folder, dtype="float32") as llm:
        expected.check(
            llm.chat([{"role": "user", "content": [video, "What?"]}], expected.params)[0]
        )


@pytest.mark.parametrize("kind", ["smolvlm", "qwen2_5_vl"])
def test_a_second_question_encodes_nothing_and_a_damaged_file_fails_alone(kind, folder_of):
    content = encode(moving_frames(40))

    def chat(video, *before):
        return [{"role": "user", "content": [*before, {"type": "video", "video": video}, "Why?"]}]

    with LLM(folder_of(kind), dtype="float32") as llm:
        runner = llm._engine.core.executor
        encoded = []
        launch = runner.launch
        runner.launch = lambda step: encoded.extend(step.encode) or launch(step)
        good, bad = llm.chat([chat(content), chat(content[: len(content) // 2])], greedy(2))
        assert (good.error, len(encoded)) == (None, 4)
        assert "damaged or cut off" in bad.error
        (again,) = llm.chat(chat(content, "Text before it defeats the prefix cache."), greedy(2))
        assert (again.num_image_tokens, len(encoded)) == (good.num_image_tokens, 4)
