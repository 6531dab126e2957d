"""What each narrower mode costs in quality, on real models, against Foveate in float32.

Each mode is fed float32's answer token by token. At each position, its distribution over the whole
vocabulary is compared with float32's.
"""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pypdfium2
import torch
from PIL import Image
from torch import Tensor

from benchmarks import pages
from benchmarks.support import engines
from benchmarks.support.simulated_fp8 import simulated_fp8
from foveate import LLM, SamplingParams
from foveate.models.layers.decoder import Decoder
from foveate.processors.prompts import Chat

# Engine options. The two fp8 modes simulate a GPU's rounding with the reference kernels.
MODES = engines.MODES | {"fp8": {"quantization": "fp8"}, "fp8-kv": {}}
_PAGE = Path(__file__).parents[1] / "examples/documents/harvest.pdf"
# Photographs, scans, drawings and textures that come with scikit-image.
_IMAGES = (
    *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "color.png", "grass.png", "horse.png", "hubble_deep_field.jpg"),
    *("ihc.png", "logo.png", "moon.png", "motorcycle_left.png", "page.png", "retina.jpg"),
    *("rocket.jpg", "text.png"),
)
_QUESTIONS = (
    "Describe this image in detail.",
    "What colours and shapes stand out, and where are they?",
    "Where might this picture come from? Explain why.",
)
_PAGE_DPI = 150


class Quality(NamedTuple):
    positions: int
    mean_kl: float  # in nats
    same: int  # positions with float32's best token


def _chat(image: Image.Image, question: str, tiling: dict[str, Any]) -> Chat:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return Chat(messages=[{"role": "user", "content": parts}], mm_processor_kwargs=tiling)


def photographs(count: int) -> list[Chat]:
    """One tile each. After all the images, they come again with other questions."""
    prompts = []
    for number in range(count):
        with (files("skimage") / "data" / _IMAGES[number % len(_IMAGES)]).open("rb") as file:
            image = Image.open(file).convert("RGB")
        question = _QUESTIONS[number % len(_QUESTIONS)]
        prompts.append(_chat(image, question, {"do_image_splitting": False}))
    return prompts


def first_pages(documents: Sequence[Path], longest_edge: int) -> list[Chat]:
    images = (pypdfium2.PdfDocument(path)[0].render(_PAGE_DPI / 72).to_pil() for path in documents)
    tiling = {"size": {"longest_edge": longest_edge}}
    return [_chat(image.convert("RGB"), pages.QUESTION, tiling) for image in images]


@contextlib.contextmanager
def load(model: str | Path, mode: str = "float32", **options: Any) -> Iterator[LLM]:
    """Without drafts, so that a step has one row of logits."""
    options |= {"device": "cpu", "dtype": "float32", **MODES[mode]}
    with contextlib.ExitStack() as stack:
        if mode in ("fp8", "fp8-kv"):
            stack.enter_context(simulated_fp8(kv_cache=mode == "fp8-kv"))
        no_drafts = {"num_speculative_tokens": 0}
        yield stack.enter_context(LLM(model, speculative_config=no_drafts, **options))


def logprobs_of(llm: LLM, prompt: Any, max_tokens: int, forced: Tensor | None = None) -> Tensor:
    """[positions, vocabulary], along the greedy answer or along the `forced` tokens."""
    rows: list[Tensor] = []
    compute = Decoder.logits

    def logits(decoder: Decoder, hidden: Tensor) -> Tensor:
        (own,) = compute(decoder, hidden)
        rows.append(own.log_softmax(-1))
        if forced is not None:
            own = torch.zeros_like(own).index_fill_(0, forced[len(rows) - 1], 1)
        return own[None]

    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=forced is not None)
    with mock.patch.object(Decoder, "logits", logits):
        llm.generate(prompt, params, use_tqdm=False)
    return torch.stack(rows)


def compare(llm: LLM, prompts: Sequence[Any], exact: Sequence[Tensor]) -> Quality:
    """`exact` is float32's `logprobs_of` for each prompt."""
    total = 0.0
    same = 0
    for prompt, expected in zip(prompts, exact, strict=True):
        tokens = expected.argmax(-1)
        own = logprobs_of(llm, prompt, len(tokens), tokens)
        total += float((expected.exp() * (expected - own)).sum(-1).double().sum())
        same += int((own.argmax(-1) == tokens).sum())
    positions = sum(map(len, exact))
    return Quality(positions, total / positions, same)


def measure(
    model: str, prompts: Sequence[Any], max_tokens: int, modes: Sequence[str]
) -> Iterator[tuple[str, Quality]]:
    with load(model) as llm:
        exact = [logprobs_of(llm, prompt, max_tokens) for prompt in prompts]
    for mode in modes:
        with load(model, mode) as llm:
            yield mode, compare(llm, prompts, exact)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES)[1:])
    parser.add_argument("--photographs", type=int, default=len(_IMAGES), help="how many")
    parser.add_argument("--photograph-tokens", type=int, default=64)
    parser.add_argument("--pages", nargs="*", type=Path, default=[_PAGE], metavar="PDF")
    parser.add_argument("--page-tokens", type=int, default=256)
    parser.add_argument("--page-edge", type=int, default=2048, help="in pixels; a tile has 512")
    arguments = parser.parse_args()
    tasks = (
        (engines.MODEL, photographs(arguments.photographs), arguments.photograph_tokens),
        (pages.MODEL, first_pages(arguments.pages, arguments.page_edge), arguments.page_tokens),
    )
    print("| Model | Mode | Mean KL | Same best token | Positions |\n|---|---|--:|--:|--:|")
    for model, prompts, max_tokens in tasks:
        for mode, found in measure(model, prompts, max_tokens, arguments.modes) if prompts else ():
            print(
                f"| {model.partition('/')[2]} | {mode} | {found.mean_kl:.5f} | "
                f"{found.same / found.positions:.1%} | {found.positions} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
