"""From a process's start to its first token: `foveate ask` and a transformers script, in turns."""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from benchmarks.support.engines import MODEL
from benchmarks.support.workloads import DESCRIBE

_IMAGE = "examples/images/stop_sign.jpg"
_SCRIPT = f"""
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained({MODEL!r}, backend="pil")
model = AutoModelForImageTextToText.from_pretrained({MODEL!r}, dtype=torch.float32)
text = "<|im_start|>User:<image>{DESCRIBE}<end_of_utterance>\\\\nAssistant:"
image = Image.open({_IMAGE!r})
inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
print(processor.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""
_ASK = ["ask", _IMAGE, "--prompt", DESCRIBE, "--detail", "low", "--device", "cpu"]
COMMANDS = {
    "Foveate": ["-m", "foveate", *_ASK, "--max-tokens", "64"],
    "transformers": ["-c", _SCRIPT],
}


def first_token(arguments: list[str]) -> tuple[float, int]:
    """Seconds, and the peak bytes of the whole run."""
    began = time.perf_counter()
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment,
    ) as process:
        if not process.stdout.read(1):
            sys.exit(f"{process.stderr.read().decode()}\nRun `foveate download {MODEL}` first.")
        seconds = time.perf_counter() - began
        usage = os.wait4(process.pid, 0)[2]
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    rounds = [[*map(first_token, COMMANDS.values())] for _ in range(parser.parse_args().runs)]
    for name, runs in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        seconds, peaks = zip(*runs, strict=True)
        print(
            f"{name}: {median(seconds):.1f} s, from {min(seconds):.1f} to {max(seconds):.1f}. "
            f"Peak memory {max(peaks) / 1e9:.2f} GB."
        )


if __name__ == "__main__":
    main()
