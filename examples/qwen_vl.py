"""Qwen-VL: reads a receipt, with a limit on the image's pixels and so on its tokens.

python examples/qwen_vl.py [MODEL]
"""

import sys
from pathlib import Path

from foveate import LLM, SamplingParams

IMAGES = Path(__file__).parent / "images"


def main(model: str = "Qwen/Qwen3-VL-2B-Instruct") -> None:
    content = [{"type": "image", "image": IMAGES / "receipt.webp"}, "Transcribe this receipt."]
    with LLM(model, mm_processor_kwargs={"max_pixels": 256 * 192}) as llm:
        params = SamplingParams(temperature=0, max_tokens=64)
        (output,) = llm.chat([{"role": "user", "content": content}], params)
    print(output.error or output.outputs[0].text.strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
