"""SmolVLM: describes each sample image, with all requests in one batch.

python examples/smolvlm.py [MODEL]
"""

import sys
from pathlib import Path

from foveate import LLM, SamplingParams

IMAGES = Path(__file__).parent / "images"


def main(model: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> None:
    paths = [IMAGES / name for name in ("house.png", "receipt.webp", "stop_sign.jpg")]
    question = {"type": "text", "text": "Describe this image."}
    conversations = [
        [{"role": "user", "content": [{"type": "image", "image": path}, question]}]
        for path in paths
    ]
    with LLM(model, detail="low") as llm:  # one tile is enough for these simple images
        outputs = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=32))
    for path, output in zip(paths, outputs, strict=True):
        print(f"{path.name}: {output.error or output.outputs[0].text.strip()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
