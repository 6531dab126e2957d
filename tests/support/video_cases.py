"""Video prompts, and what transformers' processors make of them.

Those need torchvision, which the tests lack, so their outputs are recorded in video_cases.json. To
record them again, install torchvision and num2words, and run `python -m tests.support.video_cases`.
"""

import hashlib
import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.checkpoints import internvl, qwen_vl, smolvlm2
from tests.support.pictures import picture
from tests.support.videos import LOSSLESS, encode, moving_frames

RECORD = Path(__file__).with_suffix(".json")
_QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_SAMPLED = {"fps": 5.0, "total_num_frames": 50, "duration": 10.0, "frames_indices": [3, 9, 22, 41]}


@dataclass(frozen=True)
class VideoCase:
    """A video is (frames, width, height), and is a lossless H.264 file unless `form` says."""

    videos: tuple = ((40, 64, 48),)
    fps: float = 10
    options: dict = field(default_factory=dict)
    # What transformers must be told in order to sample as the publisher does by default.
    defaults: dict = field(default_factory=dict)
    form: str = "file"
    text: str = "What is {video} about?"

    @property
    def frames(self):
        return [moving_frames(*video, seed=seed) for seed, video in enumerate(self.videos)]

    @property
    def images(self):
        return [picture(50, 30, 9)] * self.text.count("{image}")

    @property
    def sources(self):
        if self.form == "file":
            return [encode(frames, self.fps, **LOSSLESS) for frames in self.frames]
        return [(frames, _SAMPLED) if self.form == "pair" else frames for frames in self.frames]

    def prompt(self, kind):
        video, image = ("<video>", "<IMG_CONTEXT>" if kind == "internvl" else "<image>")
        if kind.startswith("qwen"):
            video, image = _QWEN_VIDEO, _QWEN_IMAGE
        text = self.text.format(video=video, image=image)
        media = {"video": self.sources, "image": self.images}
        return {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": self.options}


def _common(defaults):
    mixed = "First {video}, then {image} and {video}\nWell?"
    return {
        "default": VideoCase(defaults=defaults),
        "fps": VideoCase(((70, 38, 90),), 30000 / 1001, {"fps": 3}),
        "count": VideoCase(((23, 130, 34),), 1, {"num_frames": 6}),
        "mixed": VideoCase(((20, 64, 48), (20, 64, 48)), options={"num_frames": 2}, text=mixed),
        "array": VideoCase(((5, 45, 37),), form="array"),
        "pair": VideoCase(((4, 21, 16),), form="pair"),
    }


_CAPPED = {"cap_pixels_per_frame": True, "fps": 2}
_QWEN2 = _common({"fps": 2}) | {"capped": VideoCase(options=_CAPPED | {"max_video_tokens": 60})}
_QWEN3 = _common({}) | {
    "capped": VideoCase(options=_CAPPED | {"max_video_tokens": 5}),
    "odd": VideoCase(((35, 6, 20),)),
}
CASES = {
    "smolvlm": _common({"fps": 1}) | {"long": VideoCase(((150, 32, 32),), 2, defaults={"fps": 1})},
    "internvl": _common({"num_frames": 8}),
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen3_vl": _QWEN3,
    smolvlm2.SMOLVLM2: {
        "default": VideoCase(
            ((30, 320, 180),),
            defaults={"fps": 1},
            text="<|im_start|>User: {video}Describe it.<end_of_utterance>\nAssistant:",
        )
    },
}


def save_checkpoint(kind, folder):
    """Qwen3-VL's has its own file of video settings, and normalises video differently."""
    if kind == "smolvlm":
        smolvlm2.save_tiny_checkpoint(folder)
        path = folder / "preprocessor_config.json"
        sampling = {"fps": 1, "max_frames": 21, "video_size": {"longest_edge": 32}}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"video_sampling": sampling}))
    elif kind == "internvl":
        internvl.save_tiny_checkpoint(folder)
    elif kind == "qwen2_5_vl":  # time then runs ahead of the tokens' indices
        qwen_vl.save_tiny_checkpoint(folder, kind, vision_config={"tokens_per_second": 25})
    else:
        qwen_vl.save_tiny_checkpoint(folder, kind)
    if kind == "qwen3_vl":
        size = {"shortest_edge": 256, "longest_edge": 150 * 64}
        stored = {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 4, "size": size}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(stored))
    return folder


def digest(pixels):
    """Of 8-bit values, in transformers' order."""
    return hashlib.sha256(np.ascontiguousarray(pixels, np.uint8)).hexdigest()[:16]


def expand_runs(text):
    return re.sub(r"(<[^<>]+>)\*(\d+);", lambda run: run[1] * int(run[2]), text)


def _collapse_runs(text):
    return re.sub(r"(<[^<>]+>)\1+", lambda run: f"{run[1]}*{len(run[0]) // len(run[1])};", text)


def _record(processor, kind, case, folder):
    from transformers.video_utils import load_video

    videos = case.frames
    options = {"do_sample_frames": False}
    if case.form == "file":
        loaded = []
        for content in case.sources:
            (folder / "clip.mp4").write_bytes(content)
            loaded.append(load_video(str(folder / "clip.mp4"), backend="pyav"))
        videos, metadata = map(list, zip(*loaded, strict=True))
        options = {"do_sample_frames": True, "video_metadata": metadata, **case.defaults}
    elif case.form == "pair":
        options["video_metadata"] = [dict(_SAMPLED)]
    if kind == "qwen3_vl" and "num_frames" in case.options:
        options["fps"] = None
    inputs = processor(
        text=case.prompt(kind)["prompt"],
        videos=videos,
        return_tensors="pt",
        images=case.images or None,
        **{"do_rescale": False, "do_normalize": False, **options, **case.options},
    )
    # SmolVLM2's processor drops an image's pixels beside a video's, so it is asked for each.
    if "smolvlm" in kind.lower() or kind == "internvl":
        options = options | case.options | {"do_rescale": False, "do_normalize": False}
        (pixels, *_) = processor.video_processor(videos, **options, return_tensors="pt").values()
    else:
        pixels = inputs["pixel_values_videos"]
    kept = ("video_grid_thw", "second_per_grid_ts")
    return {
        "text": _collapse_runs(processor.tokenizer.decode(inputs["input_ids"][0])),
        "pixels": digest(pixels),
        "mean": list(processor.video_processor.image_mean),
        "std": list(processor.video_processor.image_std),
        **{name: torch.as_tensor(inputs[name]).tolist() for name in kept if name in inputs},
    }


def main():
    lines = []
    for kind, cases in CASES.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            model = kind if "/" in kind else save_checkpoint(kind, folder)
            processor = transformers.AutoProcessor.from_pretrained(model)
            for title, case in cases.items():
                recorded = _record(processor, kind, case, folder)
                lines.append(f"{json.dumps(f'{kind} {title}')}: {json.dumps(recorded)}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
