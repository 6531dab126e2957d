"""Streams a chat completion from `foveate serve`, with the `openai` package.

python examples/openai_client.py [URL]
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

IMAGE = Path(__file__).parent / "images" / "stop_sign.jpg"


def main(url: str = "http://127.0.0.1:8000/v1") -> None:
    client = OpenAI(base_url=url, api_key=os.environ.get("FOVEATE_API_KEY", "none"))
    image = f"data:image/jpeg;base64,{base64.b64encode(IMAGE.read_bytes()).decode()}"
    stream = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": image, "detail": "low"}},
                    {"type": "text", "text": "What does the sign say?"},
                ],
            }
        ],
        max_tokens=64,
        stream=True,
    )
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
