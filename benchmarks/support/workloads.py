"""The workloads, and unique photographs that no cache can hold."""

import io
import random
from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from PIL import Image

DESCRIBE = "Describe this image in detail."
# Public-domain and CC0 photographs that come with scikit-image.
_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")


@dataclass(frozen=True)
class Workload:
    questions: tuple[str, ...]
    new_tokens: int
    tiles: int  # distinct ones
    prompt_tokens: int  # that have to be computed
    together: bool = False
    split: bool = False

    def images(self, seed: str) -> list[Image.Image]:
        """One for each question. Those asked in turn are about the same image."""
        size = (640, 427) if self.split else (512, 512)
        count = len(self.questions) if self.tiles else 0
        return [photograph(size, f"{seed}:{n if self.together else 0}") for n in range(count)]


WORKLOADS = {
    "latency": Workload((DESCRIBE,), 64, tiles=1, prompt_tokens=81),
    "throughput": Workload((DESCRIBE,) * 16, 64, tiles=16, prompt_tokens=16 * 81, together=True),
    "tiles": Workload((DESCRIBE,), 32, tiles=13, prompt_tokens=876, split=True),
    "repeat": Workload(
        (DESCRIBE, "What colours stand out?", "Is there a person in it?", "Where was it taken?"),
        32,
        tiles=1,
        prompt_tokens=81 + 3 * 11,
    ),
    "decode": Workload(("Tell a long story.",), 128, tiles=0, prompt_tokens=14),
}


def photograph(size: tuple[int, int], seed: str) -> Image.Image:
    """A crop at fractional offsets, so that no two seeds give the same pixels."""
    rng = random.Random(seed)
    with (files("skimage") / "data" / rng.choice(_PHOTOGRAPHS)).open("rb") as file:
        image = Image.open(file).convert("RGB")
    left, top, right, bottom = (rng.uniform(0, 40) for _ in range(4))
    return image.resize(size, box=(left, top, image.width - right, image.height - bottom))


def noisy_jpeg(size: tuple[int, int], seed: int) -> bytes:
    """Adds sensor noise, since an enlarged photograph would decode unrealistically fast."""
    noise = np.random.default_rng(seed).normal(0, 4, (size[1], size[0], 1))
    pixels = (np.asarray(photograph(size, str(seed))) + noise).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
