"""Makes a video of a rolling ball, and asks two questions. The second encodes no frame again.

python examples/video.py [MODEL]
"""

import sys
import tempfile
from pathlib import Path

import av
from PIL import Image, ImageDraw

from foveate import LLM, SamplingParams

QUESTIONS = ["What happens in this video?", "What colour is the ball?"]


def write_video(path: Path) -> None:
    with av.open(path, "w") as output:
        stream = output.add_stream("h264", rate=10, width=320, height=240)
        for step in range(40):
            image = Image.new("RGB", (320, 240), "skyblue")
            draw = ImageDraw.Draw(image)
            draw.rectangle((0, 180, 320, 240), "forestgreen")
            draw.circle((40 + 6 * step, 150), 30, "red")
            output.mux(stream.encode(av.VideoFrame.from_image(image)))
        output.mux(stream.encode())


def main(model: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct") -> None:
    params = SamplingParams(temperature=0, max_tokens=48)
    with tempfile.TemporaryDirectory() as folder, LLM(model) as llm:
        clip = Path(folder, "ball.mp4")
        write_video(clip)
        video = {"type": "video_url", "video_url": {"url": clip.as_uri()}}
        for question in QUESTIONS:
            messages = [{"role": "user", "content": [video, question]}]
            (output,) = llm.chat(messages, params, use_tqdm=False)
            print(f"{question} ({output.num_cached_tokens} cached tokens)")
            print(output.outputs[0].text.strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
