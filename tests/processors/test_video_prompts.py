"""A video in a prompt: its forms, options, fitting to the context, and refusals."""

import base64
import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from foveate.models.files import resolve_files
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.families.smolvlm_video import in_words
from foveate.processors.media.video.container import VideoFile
from foveate.processors.prompts import Chat
from foveate.workers.config.options import EngineOptions
from foveate.workers.startup import make_builder
from tests.support.pictures import encoded, picture
from tests.support.video_cases import save_checkpoint
from tests.support.videos import LOSSLESS, encode, moving_frames
from tests.support.web import WebServer

FRAMES = moving_frames(40)
CLIP = encode(FRAMES, 2, **LOSSLESS)
KINDS = ["smolvlm", "internvl", "qwen2_5_vl", "qwen3_vl"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: save_checkpoint(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def smolvlm2(make_processor, folder_of):
    return make_processor(folder_of("smolvlm"))


def chat(*parts, **fields):
    return Chat(messages=[{"role": "user", "content": [*parts, "Why?"]}], **fields)


def part(video=CLIP, **fields):
    return {"type": "video", "video": video, **fields}


def contents(processed):
    return processed.token_ids, [processed.items[item].key for item in processed.layout[::4, 0]]


def raw(video):
    return {"prompt": "<video>Why?", "multi_modal_data": {"video": video}}


def test_a_file_in_any_form(smolvlm2, tmp_path):
    path = tmp_path / "clip"
    path.write_bytes(CLIP)
    expected = contents(smolvlm2(chat(part())))
    data_url = f"data:video/mp4;base64,{base64.b64encode(CLIP).decode()}"
    with WebServer({"clip": CLIP}) as web:
        for given in (
            part(path),
            part({"bytes": CLIP, "path": None}),
            {"type": "video", "path": str(path)},
            {"type": "video_url", "video_url": {"url": data_url}},
            {"video_url": path.as_uri()},
            {"type": "video_url", "video_url": {"url": f"{web.url}/clip"}},
            part((FRAMES, {"fps": 2})),
            part((FRAMES, VideoMetadata(total_num_frames=40, fps=2, duration=20))),
        ):
            assert contents(smolvlm2(chat(given))) == expected
        assert web.hits == {"/clip": 1}


def test_frames_in_any_form(smolvlm2):
    frames = FRAMES[:3]
    files = [encoded(Image.fromarray(frame)) for frame in frames]
    expected = contents(smolvlm2(raw(frames)))
    for given in (
        [frames],
        [*frames],
        files,
        [files],
        [*map(Image.fromarray, frames)],
        torch.from_numpy(frames).permute(0, 3, 1, 2),
        (frames, None),
        [(frames, {"frames_indices": [0, 1, 2], "video_backend": "opencv"})],
        "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files),
    ):
        assert contents(smolvlm2(raw(given))) == expected


def test_fps_is_the_rate_of_frames_that_come_without_one(make_processor, folder_of):
    processor = make_processor(folder_of("qwen3_vl"))
    token_ids = processor(chat(part(FRAMES[:4]), mm_processor_kwargs={"fps": [0.5]})).token_ids
    text = processor.family.tokenizer.decode(token_ids)
    assert "<1.0 seconds>" in text and "<5.0 seconds>" in text


def test_fps_and_frames_indices_give_the_duration(smolvlm2):
    frames = (FRAMES[:3], {"frames_indices": [0, 60, 120]})
    text = smolvlm2.family.tokenizer.decode(smolvlm2(chat(part(frames, fps=2))).token_ids)
    assert "from a 0:01:00 [H:MM:SS] video" in text and "Frame from 01:00" in text


def test_smolvlm2_takes_transformers_template_for_a_video(smolvlm2):
    expected = "<|im_start|>User: <video>Why?<end_of_utterance>\nAssistant:"
    assert smolvlm2(chat(part())).text == expected


def test_a_template_that_knows_video_places_it(make_processor, folder_of):
    template = (
        "{% for p in messages[0].content %}{{ 'Video 1: <|video_pad|>' if p.type == 'video' else "
        "'<|image_pad|>' if p.type == 'image' else p.text }}{% endfor %}"
    )
    processor = make_processor(folder_of("qwen2_5_vl"), chat_template=template)
    assert processor(chat(part())).text == "Video 1: <|video_pad|>Why?"


@pytest.mark.parametrize("kind", KINDS)
def test_a_tag_in_a_message_is_only_text(kind, make_processor, folder_of):
    processor = make_processor(folder_of(kind))
    text = "<video> <|vision_start|><|video_pad|><|vision_end|>"
    plain = processor(chat(part()))
    processed = processor(chat(part(), text))
    assert len(processed.image_indices) == len(plain.image_indices)
    assert f"{text}Why?" in processor.family.tokenizer.decode(processed.token_ids)


@pytest.mark.parametrize("kind", KINDS)
def test_auto_takes_fewer_frames_in_place_of_a_refusal(kind, make_processor, folder_of):
    whole = make_processor(folder_of(kind)).measure(chat(part()))
    context = len(whole.token_ids) * 2 // 3
    processor = make_processor(folder_of(kind), context)
    processed = processor(chat(part()), max_tokens=10)
    (video,) = processor.measure(chat(part()), max_tokens=10).videos
    assert processed.detail_reduced and not whole.detail_reduced
    assert context * 2 // 3 < len(processed.token_ids) <= context - 10
    assert video.frames < whole.videos[0].frames
    if kind != "qwen3_vl":  # there, a request for fewer frames makes each larger
        asked = processor(chat(part(num_frames=video.frames, detail="high")))
        assert contents(asked) == contents(processed)
    with pytest.raises(RequestError, match=r"\d+ frames of video") as raised:
        processor(chat(part(detail="high")))
    assert raised.value.code is ErrorCode.PROMPT_TOO_LONG


@pytest.mark.parametrize("kind", KINDS)
def test_low_detail_and_max_frames(kind, make_processor, folder_of):
    processor = make_processor(folder_of(kind), mm_processor_kwargs={"fps": 2})
    for given, frames in [
        (part(detail="low"), 8),
        (part(max_frames=6), 6),
        (part(num_frames=4), 4),
        (part(FRAMES, max_frames=5), 5),
        (part(FRAMES[:1]), 1),
        (part(encode(FRAMES[:1])), 1),
    ]:
        assert processor.measure(chat(given)).videos[0].frames == frames
        assert not processor(chat(given)).detail_reduced


def test_frames_shrink_to_what_the_engine_can_encode(make_processor, folder_of):
    processor = make_processor(folder_of("qwen2_5_vl"))
    processor.settings = replace(processor.settings, max_item_rows=20)
    processed = processor(chat(part()))
    assert len(processed.items) == 20 and max(item.rows for item in processed.items) <= 20
    with pytest.raises(RequestError, match="encodes at most 20"):
        processor(chat(part(detail="high")))


def test_min_pixels_does_not_lift_the_cap_on_a_frame(make_processor, folder_of):
    """A token is 8 by 8 pixels, so 12 of them hold a 64x48 frame at half its size."""
    processor = make_processor(folder_of("qwen3_vl"))
    options = {"min_pixels": 128, "max_pixels": 64 * 48, "max_video_tokens": 12}
    (video,) = processor.measure(chat(part(FRAMES), mm_processor_kwargs=options)).videos
    assert video.tokens == 20 * 12


def test_a_second_question_decodes_nothing(make_processor, folder_of, tmp_path, monkeypatch):
    processor = make_processor(folder_of("smolvlm"))
    path = tmp_path / "clip.mp4"
    path.write_bytes(CLIP)
    first = [contents(processor(chat(part(source)))) for source in (path, CLIP)]
    with monkeypatch.context() as patch:
        patch.delattr(VideoFile, "_open")
        assert [contents(processor(chat(part(s)))) for s in (path, bytearray(CLIP))] == first
    path.write_bytes(encode(FRAMES[::-1], 2, **LOSSLESS))
    assert contents(processor(chat(part(path)))) != first[0]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (raw([CLIP, CLIP]), "1 video tags for 2 videos"),
        (raw([CLIP] * 3), "limit_mm_per_prompt allows 2"),
        ({"prompt_token_ids": [1], "multi_modal_data": {"video": CLIP}}, "needs text"),
        (raw(FRAMES[0]), "is not a video"),
        (raw(FRAMES[:0]), "1 to 16,384 frames"),
        (raw(5), "not int"),
        (raw([picture(8, 8), picture(9, 8)]), "one size"),
        (raw((CLIP, {"fps": 2})), "its own metadata"),
        (raw((FRAMES, {"fsp": 2})), "Did you mean 'fps'"),
        (raw((FRAMES, {"fps": 0})), "fps in a video's metadata"),
        (raw((FRAMES, {"frames_indices": [1]})), "40 whole numbers"),
        (raw((FRAMES[:2], {"frames_indices": [2, 1]})), "must ascend"),
        (raw((FRAMES, {"total_num_frames": 3})), "at least 40"),
        (chat(part(None)), "missing or null"),
        (chat(part(fps=float("nan"))), "fps must be"),
        (chat(part(num_frames=0)), "num_frames"),
        (chat(part(max_pixels=100)), "takes no 'max_pixels'"),
        (chat({"type": "video_url", "video_url": {"url": "a", "fps": 1}}), "beside 'video_url'"),
        (chat({"type": "image", "image": CLIP}), "it is a video"),
    ],
)
def test_bad_input_is_explained(prompt, message, make_processor, folder_of):
    processor = make_processor(folder_of("smolvlm"), limit_mm_per_prompt={"video": 2})
    with pytest.raises(RequestError, match=message):
        processor(prompt)


def test_bad_options_fail_at_the_start(make_processor, folder_of):
    with pytest.raises(RequestError, match="give only one"):
        make_processor(folder_of("internvl"), mm_processor_kwargs={"fps": 1, "num_frames": 2})


@pytest.mark.parametrize("prompt", [raw(CLIP), chat(part())])
def test_a_model_without_video_refuses_it_by_name(processor, prompt):
    with pytest.raises(RequestError, match="Idefics3ForConditionalGeneration, takes no video"):
        processor(prompt)


def test_transformers_processor_refuses_video(tiny):
    options = EngineOptions.parse({"model": tiny, "model_impl": "transformers"})
    processor = make_builder(options, resolve_files).processor
    for prompt in (raw(CLIP), chat(part())):
        with pytest.raises(RequestError, match="takes no video"):
            processor(prompt)


def test_video_settings_that_cannot_run_leave_images_working(make_processor, tmp_path):
    folder = save_checkpoint("internvl", tmp_path)
    (folder / "video_preprocessor_config.json").write_text(json.dumps({"do_center_crop": True}))
    processor = make_processor(folder)
    assert processor(chat({"type": "image", "image": np.zeros((9, 9, 3), np.uint8)})).items
    with pytest.raises(RequestError, match=r"cannot take video\. do_center_crop"):
        processor(chat(part()))


def test_numbers_are_spelled_as_num2words_spells_them():
    assert [*map(in_words, (13, 40, 64, 100, 101, 768, 1001, 1100, 16384))] == [
        *("thirteen", "forty", "sixty-four", "one hundred", "one hundred and one"),
        *("seven hundred and sixty-eight", "one thousand and one", "one thousand, one hundred"),
        "sixteen thousand, three hundred and eighty-four",
    ]
