"""A Ray Data pipeline with tensor parallelism across two GPUs or two CPU processes.

python examples/ray_data.py [MODEL]

Uses the cluster at RAY_ADDRESS, or starts a local Ray instance.
"""

import sys
from pathlib import Path

import ray

from foveate import LLMImagePredictor

IMAGES = Path(__file__).parent / "images"


def main(model: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> None:
    rows = [{"name": path.name, "bytes": path.read_bytes()} for path in IMAGES.iterdir()]
    answers = LLMImagePredictor.apply(
        ray.data.from_items(rows),
        model=model,
        prompt="Describe this image.",
        sampling_params={"max_tokens": 32},
        detail="low",
        replicas=1,
        tensor_parallel_size=2,
    )
    for row in sorted(answers.take_all(), key=lambda row: row["name"]):
        print(f"{row['name']}: {row['error'] or row['generated_text'].strip()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
