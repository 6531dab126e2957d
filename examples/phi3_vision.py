"""Phi-3.5-vision: two images in one prompt, with numbered image tags.

python examples/phi3_vision.py [MODEL]
"""

import sys
from pathlib import Path

from foveate import LLM, SamplingParams

IMAGES = Path(__file__).parent / "images"


def main(model: str = "microsoft/Phi-3.5-vision-instruct") -> None:
    prompt = {
        "prompt": "<|user|>\n<|image_1|>\n<|image_2|>\nCompare them.<|end|>\n<|assistant|>\n",
        "multi_modal_data": {"image": [IMAGES / "house.png", IMAGES / "stop_sign.jpg"]},
        "mm_processor_kwargs": {"num_crops": 2},
    }
    with LLM(model) as llm:
        (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=64))
    print(output.outputs[0].text.strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
