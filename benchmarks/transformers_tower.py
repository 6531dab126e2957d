"""transformers' tower with our decoder against transformers' whole model, in one run.

The model is LLaVA-OneVision at the size of its 0.5B checkpoint, with random weights. Every request
has its own image, so no cache helps.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.support.worker import peak_memory
from benchmarks.support.workloads import photograph
from foveate import LLM, SamplingParams
from tests.support import architectures

_BACKENDS = ("transformers_tower", "transformers")
_ANSWER_TOKENS = (16, 256, 64, 128)  # in turn: a label, a transcript, a caption, a description
_PROMPT = "user: <image> Describe this image. assistant:"
_TILE = 384
_TEXT_SIZES = {
    "vocab_size": 152000,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


class Run(NamedTuple):
    start_seconds: float
    seconds: float
    prompt_tokens: int
    answers: list[list[int]]
    peak_bytes: int


def _save(folder: Path, tiny: bool) -> None:
    if tiny:
        architectures.build("llava_onevision", folder)
        return
    processor = architectures.save_processor(
        "llava_onevision", folder, images={}, settings={"num_image_tokens": (_TILE // 14) ** 2}
    )
    config = transformers.LlavaOnevisionConfig(
        text_config={"model_type": "qwen2", **_TEXT_SIZES},
        image_token_index=processor.image_token_id,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model: Any = transformers.LlavaOnevisionForConditionalGeneration(config)
    model.to(torch.bfloat16).to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        centre = float("norm" in name and name.endswith("weight"))
        weight.data.uniform_(centre - 0.03, centre + 0.03)
    model.save_pretrained(folder)


def _answer(folder: Path, backend: str, arguments: argparse.Namespace) -> Run:
    images = [photograph(arguments.size, f"tower {n}") for n in range(arguments.requests)]
    prompts = [{"prompt": _PROMPT, "multi_modal_data": {"image": image}} for image in images]
    lengths = arguments.answer_tokens
    params = [
        SamplingParams(temperature=0, max_tokens=lengths[n % len(lengths)], ignore_eos=True)
        for n in range(arguments.requests)
    ]
    began = time.perf_counter()
    with LLM(folder, device=arguments.device, model_impl=backend) as llm:
        started = time.perf_counter()
        llm.generate("Warm up.", SamplingParams(max_tokens=2), use_tqdm=False)
        submitted = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - submitted
    if errors := [output.error for output in outputs if output.error]:
        raise RuntimeError(errors[0])
    return Run(
        start_seconds=started - began,
        seconds=seconds,
        prompt_tokens=sum(len(output.prompt_token_ids) for output in outputs),
        answers=[list(output.outputs[0].token_ids) for output in outputs],
        peak_bytes=peak_memory(),
    )


def _in_process(function: Any, *arguments: Any) -> Any:
    """Each backend gets its own threads and its own peak of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--answer-tokens", type=int, nargs="+", default=_ANSWER_TOKENS)
    parser.add_argument("--size", type=int, nargs=2, default=(_TILE, 256), help="of each image")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try this command")
    arguments = parser.parse_args()
    arguments.size = tuple(arguments.size)
    print("| `model_impl` | Start, s | All requests, s | Output tokens/s | Peak memory, GB |")
    print("|---|--:|--:|--:|--:|")
    runs: list[Run] = []
    with tempfile.TemporaryDirectory() as folder:
        _in_process(_save, Path(folder), arguments.tiny)
        for backend in _BACKENDS:
            runs.append(run := _in_process(_answer, Path(folder), backend, arguments))
            rate = sum(map(len, run.answers)) / run.seconds
            cells = (run.start_seconds, run.seconds, rate, run.peak_bytes / 1e9)
            print(f"| `{backend}` | {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)
    ours, theirs = runs
    same = sum(own == other for own, other in zip(ours.answers, theirs.answers, strict=True))
    print(
        f"\n{theirs.seconds / ours.seconds:.2f} times as fast, for {ours.prompt_tokens:,} prompt "
        f"tokens. {same} of {arguments.requests} answers have the same tokens."
    )


if __name__ == "__main__":
    main()
