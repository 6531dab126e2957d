"""LLaVA-NeXT: runs one prompt at low and high detail, and prints the image token counts.

python examples/llava_next.py [MODEL]
"""

import sys
from pathlib import Path

from foveate import LLM, SamplingParams

IMAGES = Path(__file__).parent / "images"


def main(model: str = "llava-hf/llava-v1.6-mistral-7b-hf") -> None:
    details = ("low", "high")
    prompt = {
        "prompt": "[INST] <image>\nWhat does the sign say? [/INST]",
        "multi_modal_data": {"image": IMAGES / "stop_sign.jpg"},
    }
    prompts = [{**prompt, "detail": detail} for detail in details]
    with LLM(model) as llm:
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=64))
    for detail, output in zip(details, outputs, strict=True):
        answer = output.error or output.outputs[0].text.strip()
        print(f"{detail}, {output.num_image_tokens} image tokens: {answer}")


if __name__ == "__main__":
    main(*sys.argv[1:])
