"""From a 12-megapixel JPEG to SmolVLM's tiles on one core, beside transformers' processor."""

import argparse
import io
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoProcessor

from benchmarks.support.engines import MODEL
from benchmarks.support.workloads import noisy_jpeg
from foveate.models.files import resolve_files
from foveate.workers.config.options import EngineOptions
from foveate.workers.startup import make_builder


def timed(work: Callable[[], Any]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    runs = parser.parse_args().runs
    content = noisy_jpeg((4000, 3000), 0)
    builder = make_builder(EngineOptions.parse({"model": MODEL}), resolve_files)
    ours = builder.processor
    theirs = AutoProcessor.from_pretrained(MODEL, backend="pil").image_processor
    ways = {
        "Foveate": lambda: ours({"prompt": "<image>", "multi_modal_data": {"image": content}}),
        "transformers": lambda: theirs([Image.open(io.BytesIO(content))]),
        "Pillow's decoder alone": lambda: Image.open(io.BytesIO(content)).load(),
    }
    tiles = np.stack([item.pixels for item in ways["Foveate"]().items])
    scaled = np.asarray(ways["transformers"]()["pixel_values"])[0].transpose(0, 2, 3, 1)
    differing = np.count_nonzero(np.rint((scaled + 1) * 127.5) != tiles)
    print(f"{len(content) / 1e6:.1f} MB, {len(tiles)} tiles, {differing} values that differ.")
    rounds = [[timed(work) * 1e3 for work in ways.values()] for _ in range(runs)]
    for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {median(times):.0f} ms of CPU, from {min(times):.0f} to {max(times):.0f}")


if __name__ == "__main__":
    main()
