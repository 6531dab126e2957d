"""Gemma 3: reads a receipt as one square, and then with pan-and-scan crops beside it.

python examples/gemma3.py [MODEL]
"""

import sys
from pathlib import Path

from foveate import LLM, SamplingParams

IMAGES = Path(__file__).parent / "images"


def main(model: str = "google/gemma-3-4b-it") -> None:
    content = [{"type": "image", "image": IMAGES / "receipt.webp"}, "What is the total?"]
    params = SamplingParams(temperature=0, max_tokens=64)
    with LLM(model) as llm:
        for crops in (False, True):
            options = {"do_pan_and_scan": crops, "pan_and_scan_min_crop_size": 128}
            (output,) = llm.chat(
                [{"role": "user", "content": content}], params, mm_processor_kwargs=options
            )
            text = output.error or output.outputs[0].text.strip()
            print(f"{output.num_image_tokens} image tokens: {text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
