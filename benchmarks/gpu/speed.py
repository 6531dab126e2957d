"""Time to first token, tokens/s and images/s of a model, in Foveate and in transformers."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from foveate import LLM, SamplingParams
from foveate.models.families.base import ModelConfig

IMAGE_SIZE = (1024, 768)


class Work(NamedTuple):
    runs: int = 3  # of one request, after a warm-up
    new_tokens: int = 128
    images: int = 32  # submitted together
    tokens_per_image: int = 32


class Speed(NamedTuple):
    first_token_seconds: float
    tokens_per_second: float  # of one sequence
    images_per_second: float


class PromptShape(NamedTuple):
    tokens: int
    tiles: int


def bandwidth(device: torch.device, size: int = 2**28) -> float:
    """Memory bandwidth in bytes/s, measured by a copy that is far larger than any cache."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)

    def copy() -> None:
        for _ in range(20):
            target.copy_(source)

    return 20 * 2 * size / min(_seconds(copy, device) for _ in range(3))


def time_foveate(folder: Path, text: str, work: Work, **options: Any) -> tuple[Speed, PromptShape]:
    """Starts from decoded images, so it includes tiling and detokenizing. No image repeats."""
    seeds = itertools.count()

    def prompt() -> dict[str, Any]:
        shape = (IMAGE_SIZE[1], IMAGE_SIZE[0], 3)
        pixels = np.random.default_rng(next(seeds)).integers(0, 256, shape, np.uint8)
        return {"prompt": text, "multi_modal_data": {"image": Image.fromarray(pixels)}}

    def greedy(tokens: int) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)

    def alone() -> tuple[float, float]:
        request = prompt()
        began = time.perf_counter()
        handle = llm._engine.submit(request, greedy(work.new_tokens))
        times = [time.perf_counter() for piece in handle.stream() for _ in piece.token_ids]
        handle.result()  # raises if the request failed
        return times[0] - began, (len(times) - 1) / (times[-1] - times[0])

    def together() -> float:
        requests = [prompt() for _ in range(work.images)]
        began = time.perf_counter()
        outputs = llm.generate(requests, greedy(work.tokens_per_image), use_tqdm=False)
        if errors := [output.error for output in outputs if output.error]:
            raise RuntimeError(errors[0])
        return work.images / (time.perf_counter() - began)

    with LLM(folder, **options) as llm:
        size = llm._engine.processor.measure(prompt())
        firsts, rates = zip(*[alone() for _ in range(1 + work.runs)][1:], strict=True)
        together()  # larger steps may have kernels of their own to compile
        speed = Speed(statistics.median(firsts), statistics.median(rates), together())
    return speed, PromptShape(len(size.token_ids), size.images[0].tiles)


@torch.inference_mode()
def time_transformers(
    config: ModelConfig, shape: PromptShape, work: Work, device: torch.device, dtype: torch.dtype
) -> Speed:
    """Runs transformers' CLIP and Phi-3 on as many tiles and tokens, without the projector."""
    tower, decoder = _phi_in_transformers(config, device, dtype)
    side = config.tower.tile_size
    hidden = config.decoder.hidden

    def answer(images: int, tokens: int) -> None:
        tower(torch.randn(images * shape.tiles, 3, side, side, device=device, dtype=dtype))
        embedded = torch.randn(images, shape.tokens, hidden, device=device, dtype=dtype)
        decoder.generate(
            inputs_embeds=embedded,
            attention_mask=torch.ones(images, shape.tokens, dtype=torch.int64, device=device),
            do_sample=False,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
        )

    def median(runs: int, images: int, tokens: int) -> float:
        run = partial(answer, images, tokens)
        run()
        return statistics.median(_seconds(run, device) for _ in range(runs))

    first = median(work.runs, 1, 1)
    whole = median(work.runs, 1, work.new_tokens)
    batch = median(1, work.images, work.tokens_per_image)
    return Speed(first, (work.new_tokens - 1) / (whole - first), work.images / batch)


def _phi_in_transformers(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
    tower = config.tower
    decoder = config.decoder
    clip = transformers.CLIPVisionConfig(
        hidden_size=tower.width,
        intermediate_size=tower.mlp_width,
        num_hidden_layers=tower.layers - 1,  # Phi reads the last but one
        num_attention_heads=tower.heads,
        image_size=tower.tile_size,
        patch_size=tower.patch_size,
    )
    phi = transformers.Phi3Config(
        vocab_size=decoder.vocab_size,
        hidden_size=decoder.hidden,
        intermediate_size=decoder.mlp_width,
        num_hidden_layers=decoder.layers,
        num_attention_heads=decoder.attention[0].heads,
        pad_token_id=0,
        eos_token_id=2,
    )
    with device:
        return (
            transformers.AutoModel.from_config(clip, dtype=dtype).eval(),
            transformers.AutoModelForCausalLM.from_config(phi, dtype=dtype).eval(),
        )


def _seconds(run: Callable[[], None], device: torch.device) -> float:
    def settled() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    began = settled()
    run()
    return settled() - began
