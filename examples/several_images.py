"""Two images in one message, with text between them. `chat` applies the chat template.

python examples/several_images.py [MODEL]
"""

import sys
from pathlib import Path

from foveate import LLM, SamplingParams

IMAGES = Path(__file__).parent / "images"


def main(model: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> None:
    content = [
        {"type": "text", "text": "The first:"},
        {"type": "image", "image": IMAGES / "house.png"},
        {"type": "text", "text": "The second:"},
        {"type": "image", "image": IMAGES / "stop_sign.jpg"},
        {"type": "text", "text": "How do they differ?"},
    ]
    with LLM(model, detail="low") as llm:
        params = SamplingParams(temperature=0, max_tokens=32)
        (output,) = llm.chat([{"role": "user", "content": content}], params)
    print(output.outputs[0].text.strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
