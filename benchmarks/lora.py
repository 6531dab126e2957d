"""A batch that mixes two LoRA adapters with the base model, against the base model alone."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers

from benchmarks.support.workloads import DESCRIBE, photograph
from foveate import LLM, LoRARequest, SamplingParams
from foveate.workers.config.options import DEFAULT_MODEL

_TARGETS = {"decoder": r".*text_model.*_proj", "everywhere": "all-linear"}


class Case(NamedTuple):
    targets: str
    same_image: bool
    warm: bool


_CASES = {
    "One image, cold; decoder": Case("decoder", same_image=True, warm=False),
    "One image, warm; tower too": Case("everywhere", same_image=True, warm=True),
    "One image, cold; tower too": Case("everywhere", same_image=True, warm=False),
    "An image each, cold; tower too": Case("everywhere", same_image=False, warm=False),
}


def save_adapters(model: str, folder: Path, targets: str, rank: int) -> list[LoRARequest]:
    requests = []
    for number in (1, 2):
        torch.manual_seed(number)
        base = transformers.AutoModelForImageTextToText.from_pretrained(model)
        config = peft.LoraConfig(
            r=rank, lora_alpha=1, target_modules=_TARGETS[targets], init_lora_weights=False
        )
        path = folder / f"{targets}-{number}"
        peft.get_peft_model(base, config).save_pretrained(path)
        requests.append(LoRARequest(path.name, number, str(path)))
    return requests


def seconds(
    llm: LLM, case: Case, adapters: list[LoRARequest | None], seed: str, tokens: int
) -> float:
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": image}, DESCRIBE]}]
        for number in range(len(adapters))
        for image in [photograph((512, 512), f"{seed}:{0 if case.same_image else number}")]
    ]
    if case.warm:
        llm.chat(chats, SamplingParams(max_tokens=1), False, adapters)
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    start = time.perf_counter()
    outputs = llm.chat(chats, params, False, adapters)
    elapsed = time.perf_counter() - start
    if errors := [output.error for output in outputs if output.error]:
        raise RuntimeError(errors[0])
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--requests", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        saved = {name: save_adapters(args.model, folder, name, args.rank) for name in _TARGETS}
        base = stack.enter_context(LLM(args.model, detail="low"))
        tuned = stack.enter_context(
            LLM(args.model, detail="low", enable_lora=True, max_lora_rank=args.rank)
        )
        for request in (request for pair in saved.values() for request in pair):
            tuned.generate(
                "Hello", SamplingParams(max_tokens=2), lora_request=request, use_tqdm=False
            )
        print("| Batch; adapters | Base alone, s | Mixed, s | Slower by |\n|---|--:|--:|--:|")
        for name, case in _CASES.items():
            turns = cycle([None, *saved[case.targets]])
            mixed = [next(turns) for _ in range(args.requests)]
            runs = [
                (
                    seconds(base, case, [None] * args.requests, f"{name}{run}", args.tokens),
                    seconds(tuned, case, mixed, f"{name}{run}", args.tokens),
                )
                for run in range(args.runs)
            ]
            alone, together = map(min, zip(*runs, strict=True))
            print(
                f"| {name} | {alone:.2f} | {together:.2f} | {together / alone - 1:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
