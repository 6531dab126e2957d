"""DeepSeek-VL2: locates an object in an image, with the model's grounding tokens.

python examples/deepseek_vl2.py [MODEL]
"""

import sys
from pathlib import Path

from foveate import LLM, SamplingParams

IMAGES = Path(__file__).parent / "images"


def main(model: str = "deepseek-ai/deepseek-vl2-tiny") -> None:
    content = [
        {"type": "image", "image": IMAGES / "house.png"},
        {"type": "text", "text": "<|ref|>The tree.<|/ref|>"},
    ]
    params = SamplingParams(temperature=0, max_tokens=64)
    with LLM(model) as llm:
        (output,) = llm.chat([{"role": "user", "content": content}], params)
    print(output.outputs[0].text.strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
