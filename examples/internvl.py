"""InternVL: reads a receipt, with a checkpoint in either layout.

python examples/internvl.py [MODEL]
"""

import sys
from pathlib import Path

from foveate import LLM, SamplingParams

IMAGES = Path(__file__).parent / "images"


def main(model: str = "OpenGVLab/InternVL3_5-1B-HF") -> None:
    content = [{"type": "image", "image": IMAGES / "receipt.webp"}, "What is the total?"]
    with LLM(model) as llm:
        (output,) = llm.chat(
            [{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=64)
        )
    print(output.outputs[0].text.strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
