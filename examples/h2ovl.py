"""H2O-VL: reads a receipt.

python examples/h2ovl.py [MODEL]
"""

import sys
from pathlib import Path

from foveate import LLM, SamplingParams

IMAGES = Path(__file__).parent / "images"


def main(model: str = "h2oai/h2ovl-mississippi-800m") -> None:
    prompt = {
        "prompt": "<|prompt|><image>\nWhat is the total?<|end|><|answer|>",
        "multi_modal_data": {"image": IMAGES / "receipt.webp"},
    }
    with LLM(model) as llm:
        (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=64))
    print(output.outputs[0].text.strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
